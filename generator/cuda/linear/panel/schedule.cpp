#include "generator/cuda/linear/panel/schedule.h"

#include <algorithm>

namespace maskforge {
namespace {

struct Worker {
  std::vector<Assignment> work;
  double load = 0;
};

// Makes the trade that best relieves the busiest worker. Only a worker's last few assignments are
// traded, which keeps the rest in token order. Returns whether there was one.
bool trade(std::vector<Worker>& workers, std::span<const double> costs) {
  const auto tail = [](Worker& worker) {
    return std::span(worker.work).last(std::min<std::size_t>(3, worker.work.size()));
  };
  Worker& busiest = *std::ranges::max_element(workers, {}, &Worker::load);
  double best_gain = 0.002 * busiest.load;
  Worker* partner = nullptr;
  std::pair<Assignment*, Assignment*> best{};
  for (Worker& other : workers) {
    for (Assignment& given : tail(busiest)) {
      for (Assignment& taken : tail(other)) {
        const double shift = costs[given.job] - costs[taken.job];
        const double gain = std::min(shift, busiest.load - other.load - shift);
        if (gain <= best_gain) continue;
        best_gain = gain;
        partner = &other;
        best = {&given, &taken};
      }
    }
  }
  if (partner == nullptr) return false;
  const double shift = costs[best.first->job] - costs[best.second->job];
  busiest.load -= shift;
  partner->load += shift;
  std::swap(*best.first, *best.second);
  return true;
}

}  // namespace

std::vector<std::vector<Assignment>> schedule(std::vector<Assignment> work,
                                              std::span<const double> job_costs, i64 workers) {
  // The last two rounds go longest first, so that the workers end together.
  std::ranges::stable_sort(std::span(work).last(std::min<i64>(std::ssize(work), 2 * workers)),
                           std::greater(), [&](const Assignment& a) { return job_costs[a.job]; });

  std::vector<Worker> pool(std::min(workers, std::ssize(work)));
  for (const Assignment& assignment : work) {
    Worker& idlest = *std::ranges::min_element(pool, {}, &Worker::load);
    idlest.work.push_back(assignment);
    idlest.load += job_costs[assignment.job];
  }
  i64 trades = 0;
  while (trades < 8 * workers && trade(pool, job_costs)) ++trades;

  std::vector<std::vector<Assignment>> lists;
  for (Worker& worker : pool) {
    std::ranges::stable_sort(worker.work, {}, &Assignment::token_tile);
    lists.push_back(std::move(worker.work));
  }
  return lists;
}

}  // namespace maskforge
