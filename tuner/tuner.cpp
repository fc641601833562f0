#include "tuner/tuner.h"

#include "runtime/cpu/host.h"
#include "runtime/stored_winner.h"
#include "tuner/likeness.h"
#include "tuner/problem_tuner.h"

namespace maskforge {
namespace {

// Problems are tuned side by side, so that the device measures for one while another compiles.
// Each holds its own buffers on the device.
constexpr double kLanes = 6;
constexpr double kBytesForAllLanes = 3.0 * (1 << 30);

// Whether the winners are whole, and come from a search at least as thorough as the one asked for.
bool suffice(std::span<const Winner> winners, Store& store, const TuneOptions& options) {
  const auto is_good = [&](const Winner& winner) {
    return find_name<Effort>(winner.effort) >= options.effort &&
           (!winner.budget_s || (options.budget_s && options.budget_s <= winner.budget_s)) &&
           stored_programs(winner, [&](const std::string& key) { return store.binary(key); });
  };
  return !winners.empty() && std::ranges::all_of(winners, is_good);
}

class Run {
 public:
  Run(const Device& device, Store& store, std::span<const TuneJob> jobs, const TuneOptions& options)
      : device_(device), store_(store), jobs_(jobs), options_(options) {
    summary_.results.resize(jobs.size());
    std::map<Key, std::size_t> places;
    for (std::size_t job = 0; job < jobs.size(); ++job) {
      const Key key = Key::of(jobs[job].problem, device.target());
      const auto [place, fresh] = places.emplace(key, tasks_.size());
      if (fresh) tasks_.push_back({key});
      tasks_[place->second].jobs.push_back(job);
    }
  }

  TuneSummary run() {
    if (options_.effort != Effort::exhaustive) find_leaders();
    std::erase_if(tasks_, [&](const Task& task) {
      const bool cached = suffice(store_.winners(task.key), store_, options_);
      if (cached) report(task, true, 0);
      return cached;
    });
    if (!tasks_.empty()) tune_tasks();
    return std::move(summary_);
  }

 private:
  struct Task {
    Key key;
    std::vector<std::size_t> jobs;
    std::optional<Key> leader;  // a like problem, whose search this one shares
  };

  // Leaders come first, so that a lane never waits for one that no lane has taken.
  void find_leaders() {
    std::vector<std::pair<Likeness, Key>> leaders;
    for (Task& task : tasks_) {
      Likeness own(task.key, *problem_of(task).operation);
      const auto like =
          std::ranges::find_if(leaders, [&](const auto& each) { return each.first.is_like(own); });
      if (like == leaders.end()) {
        leaders.emplace_back(std::move(own), task.key);
      } else {
        task.leader = like->second;
      }
    }
    std::stable_partition(tasks_.begin(), tasks_.end(),
                          [](const Task& task) { return !task.leader; });
  }

  // False if the run has failed meanwhile.
  bool wait_for_leader(const Task& task) {
    std::unique_lock lock(mutex_);
    progressed_.wait(lock,
                     [&] { return !task.leader || finished_.contains(*task.leader) || failure_; });
    return !failure_;
  }

  const Problem& problem_of(const Task& task) const { return jobs_[task.jobs.front()].problem; }

  void tune_tasks() {
    store_.check_writable();
    device_.compiler().identity();  // a missing compiler is one error, not one for each candidate
    Builder builder(device_,
                    options_.compile_threads > 0 ? options_.compile_threads : cpu::usable_cores());
    WorkerClient worker(options_.worker_command, builder.cores());
    const Workshop workshop{device_,           store_,           builder, worker, options_.effort,
                            options_.budget_s, options_.patience};
    double largest = 1;
    for (const Task& task : tasks_)
      largest = std::max(largest, problem_of(task).operation->bytes(task.key.batch));
    lanes_ =
        std::min(static_cast<std::size_t>(std::clamp(kBytesForAllLanes / largest, 1.0, kLanes)),
                 tasks_.size());
    {
      std::vector<std::jthread> lanes;
      for (std::size_t i = 0; i < lanes_; ++i) lanes.emplace_back([&] { work(workshop); });
    }
    if (failure_) std::rethrow_exception(failure_);
    summary_.compiles = builder.compiles();
  }

  // Each task gets an equal share of the budget that is left.
  Deadline stop_for(std::size_t task) const {
    if (!options_.budget_s) return Deadline::max();
    const Deadline now = Deadline::clock::now();
    const auto left = std::chrono::duration<double>(*options_.budget_s) - (now - began_);
    const i64 turns = ceil_div(static_cast<i64>(tasks_.size() - task), static_cast<i64>(lanes_));
    return now + std::chrono::floor<Deadline::duration>(left / turns);
  }

  void work(const Workshop& workshop) {
    for (std::size_t task = next_++; task < tasks_.size(); task = next_++) {
      try {
        const Task& own = tasks_[task];
        if (!wait_for_leader(own)) return;
        report(own, false, tune_problem(workshop, problem_of(own), own.leader, stop_for(task)));
      } catch (...) {
        next_ = tasks_.size();
        const std::scoped_lock lock(mutex_);
        if (!failure_) failure_ = std::current_exception();
        progressed_.notify_all();
      }
    }
  }

  void report(const Task& task, bool cached, int trials) {
    std::vector<std::string> names;
    for (const std::size_t job : task.jobs) names.push_back(jobs_[job].name);
    store_.put_names(task.key, names);
    const std::vector<Winner> winners = store_.winners(task.key);
    const std::scoped_lock lock(mutex_);
    finished_.insert(task.key);
    progressed_.notify_all();
    summary_.trials += trials;
    for (const std::size_t job : task.jobs) {
      const bool repeat = job != task.jobs.front();
      summary_.results[job] = {cached || repeat, repeat ? 0 : trials, winners};
      if (options_.progress) options_.progress(jobs_[job], summary_.results[job]);
    }
  }

  const Device& device_;
  Store& store_;
  std::span<const TuneJob> jobs_;
  const TuneOptions& options_;
  const Deadline began_ = Deadline::clock::now();
  std::vector<Task> tasks_;
  std::size_t lanes_ = 1;
  std::atomic<std::size_t> next_ = 0;
  std::mutex mutex_;
  std::condition_variable progressed_;
  std::set<Key> finished_;
  std::exception_ptr failure_;
  TuneSummary summary_;
};

}  // namespace

TuneSummary tune(const Device& device, Store& store, std::span<const TuneJob> jobs,
                 const TuneOptions& options) {
  return Run(device, store, jobs, options).run();
}

}  // namespace maskforge
