#include "generator/cuda/linear/panel/schedule.h"

#include <algorithm>
#include <limits>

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

// Time is counted in the bytes that an SM could load meanwhile.
constexpr i64 kStoreSlowness = 2;

struct Placed {
  const PanelStep* step;
  i64 token_tile;
  i64 begin;
  i64 end;
  i64 released_at;

  bool overlaps(i64 other_begin, i64 other_end) const {
    return std::max(begin, other_begin) < std::min(end, other_end);
  }
};

// The bytes that are released soonest. For loads alone this goes round and round, but it also lets
// them pass an output that is still being stored.
i64 choose_offset(std::span<const Placed> recent, i64 bytes) {
  std::pair best(std::numeric_limits<i64>::max(), i64{0});  // when they are released, and where
  // The latest steps come first, since they rule most offsets out at once.
  const auto consider = [&](i64 offset) {
    std::pair own(i64{0}, std::min(offset, kernels::kRingBytes - bytes));
    for (std::size_t left = recent.size(); left > 0; --left) {
      const Placed& other = recent[left - 1];
      if (!other.overlaps(own.second, own.second + bytes)) continue;
      own.first = std::max(own.first, other.released_at);
      if (own >= best) return;
    }
    best = std::min(best, own);
  };
  if (!recent.empty()) consider(recent.back().end);
  consider(0);
  consider(kernels::kRingBytes);
  for (const Placed& other : recent) consider(other.end);
  return best.second;
}

std::vector<Placed> place_in_ring(std::span<const PanelJob> jobs,
                                  std::span<const Assignment> list) {
  std::vector<Placed> placed;
  i64 now = 0;
  for (const Assignment& assignment : list) {
    for (const PanelStep& step : jobs[assignment.job].steps) {
      const i64 bytes = round_up(step.bytes, kernels::kRingAlignment);
      const auto recent = std::span(placed).last(
          std::min<std::size_t>(placed.size(), kernels::kMaxWaitDistance - 1));
      const bool output = step.stored_bytes > 0;
      const i64 offset = choose_offset(recent, bytes);
      now += output ? bytes / 2 : bytes;
      placed.push_back({&step, assignment.token_tile, offset, offset + bytes,
                        now + kStoreSlowness * step.stored_bytes});
    }
  }
  return placed;
}

// A long batch repeats the list, so its end comes before its beginning.
u32 wait_mask(std::span<const Placed> placed, i64 index) {
  u32 bits = 0;
  i64 earlier = index;
  for (int back = 0; back < kernels::kMaxWaitDistance - 1; ++back) {
    earlier = (earlier == 0 ? std::ssize(placed) : earlier) - 1;
    bits |= (placed[earlier].overlaps(placed[index].begin, placed[index].end) ? 1U : 0U) << back;
  }
  return bits;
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

ScheduleTables schedule_tables(std::span<const PanelJob> jobs,
                               std::span<const std::vector<Assignment>> lists, int cluster,
                               i64 capacity) {
  ScheduleTables tables{.per_cta = capacity};
  std::vector<std::vector<Placed>> workers;
  for (const std::vector<Assignment>& list : lists) {
    workers.push_back(place_in_ring(jobs, list));
    tables.per_cta = std::max(tables.per_cta, std::ssize(workers.back()) + 1);
  }
  tables.entries.resize(2 * workers.size() * cluster * tables.per_cta);
  auto word = tables.entries.begin();
  for (const std::vector<Placed>& placed : workers) {
    for (int rank = 0; rank < cluster; ++rank) {
      tables.counts.push_back(std::max<std::size_t>(1, placed.size()));
      for (i64 i = 0; i < tables.per_cta; ++i) {
        const kernels::ScheduleEntry entry =
            i < std::ssize(placed)
                ? kernels::ScheduleEntry::of(placed[i].step->starts[rank], placed[i].token_tile,
                                             placed[i].begin, wait_mask(placed, i))
                : kernels::ScheduleEntry::end();
        *word++ = entry.step;
        *word++ = entry.word;
      }
    }
  }
  return tables;
}

}  // namespace maskforge
