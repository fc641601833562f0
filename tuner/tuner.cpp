#include "tuner/tuner.h"

#include "tuner/guess.h"
#include "tuner/problem_features.h"
#include "tuner/problem_tuner.h"

namespace maskforge {
namespace {

// Problems are tuned side by side, so that the device measures for one while another compiles.
// Each holds its own buffers on the device. These limits are for each device.
constexpr double kLanes = 6;
constexpr double kBytesForAllLanes = 3.0 * (1 << 30);

class Run {
 public:
  // Without worker devices, nothing is measured.
  Run(const Target& target, const Compiler& compiler, std::span<const WorkerDevice> devices,
      Store& store, std::span<const TuneJob> jobs, const TuneOptions& options)
      : target_(target),
        compiler_(compiler),
        devices_(devices),
        store_(store),
        jobs_(jobs),
        options_(options),
        criteria_{options.effort, options.budget_s, options.renew ? compiler.identity() : ""} {
    summary_.results.resize(jobs.size());
    std::map<Key, std::size_t> places;
    for (std::size_t job = 0; job < jobs.size(); ++job) {
      const Key key = Key::of(jobs[job].problem, target);
      const auto [place, fresh] = places.emplace(key, tasks_.size());
      if (fresh) tasks_.push_back({key});
      tasks_[place->second].jobs.push_back(job);
    }
  }

  TuneSummary run() {
    if (options_.effort != Effort::exhaustive && !devices_.empty()) find_leaders();
    std::erase_if(tasks_, [&](const Task& task) { return !reason_or_report(task); });
    if (!tasks_.empty()) tune_tasks();
    return std::move(summary_);
  }

 private:
  struct Task {
    Key key;
    std::vector<std::size_t> jobs;
    std::optional<Key> leader;  // a like problem, whose search this one shares
  };

  // Followers start from the leader's trials, which an export or a pruning has dropped.
  bool can_lead(const Task& task) const {
    return retune_reason(revalidated_record(store_, task.key), criteria_) ||
           !store_.trials(task.key, generator_version()).empty();
  }

  // Leaders come first, so that a lane never waits for one that no lane has taken. Each one's
  // followers stay together, since short kernels beside long ones would wait for the GPU's clock.
  void find_leaders() {
    Leaders leaders;
    std::map<std::optional<Key>, std::size_t> turns{{std::nullopt, 0}};
    for (Task& task : tasks_) {
      turns.emplace(task.key, turns.size());
      task.leader = leaders.find(task.key, *problem_of(task).operation);
      if (!task.leader && can_lead(task)) leaders.add(task.key, *problem_of(task).operation);
    }
    std::ranges::stable_sort(tasks_, {}, [&](const Task& task) { return turns.at(task.leader); });
  }

  // False if the run has failed meanwhile.
  bool wait_for_leader(const Task& task) {
    std::unique_lock lock(mutex_);
    progressed_.wait(lock,
                     [&] { return !task.leader || finished_.contains(*task.leader) || failure_; });
    return !failure_;
  }

  const Problem& problem_of(const Task& task) const { return jobs_[task.jobs.front()].problem; }

  std::optional<RetuneReason> reason_or_report(const Task& task) {
    const std::optional<RetuneReason> reason =
        retune_reason(revalidated_record(store_, task.key), criteria_);
    if (!reason) report(task, {.cached = true});
    return reason;
  }

  void tune_tasks() {
    for (const WorkerDevice& each : devices_) {
      const auto task = std::ranges::find_if(tasks_, &Key::is_for_energy, &Task::key);
      if (task != tasks_.end()) check_objective(task->key, *each.device);
    }
    store_.check_writable();
    compiler_.identity();  // a missing compiler is one error, not one for each candidate
    Builder builder(target_, compiler_, options_.compile_threads);
    std::deque<WorkerClient> workers;
    for (const WorkerDevice& each : devices_)
      workers.emplace_back(each.worker_command, builder.cores());
    double largest = 1;
    for (const Task& task : tasks_)
      largest = std::max(largest, problem_of(task).operation->bytes(task.key.batch));
    const auto per_device =
        static_cast<std::size_t>(std::clamp(kBytesForAllLanes / largest, 1.0, kLanes));
    lanes_ =
        std::min(workers.empty() ? builder.threads() : per_device * workers.size(), tasks_.size());
    next_ = lanes_;
    {
      std::vector<std::jthread> lanes;
      for (std::size_t i = 0; i < lanes_; ++i)
        lanes.emplace_back([&, i] { work(i, builder, workers); });
    }
    if (failure_) std::rethrow_exception(failure_);
    summary_.compiles = builder.compiles();
  }

  // Each task gets an equal share of the budget that is left.
  Deadline stop_for(std::size_t task) const {
    if (!options_.budget_s) return Deadline::max();
    const Deadline now = Deadline::clock::now();
    const auto left = std::chrono::duration<double>(*options_.budget_s) - (now - began_);
    const i64 rounds = ceil_div(static_cast<i64>(tasks_.size() - task), static_cast<i64>(lanes_));
    return now + std::chrono::floor<Deadline::duration>(left / rounds);
  }

  // Each lane starts with a task of its own, so that no device goes without.
  void work(std::size_t lane, Builder& builder, std::deque<WorkerClient>& workers) {
    for (std::size_t task = lane; task < tasks_.size(); task = next_++) {
      try {
        const Task& own = tasks_[task];
        if (!wait_for_leader(own)) return;
        // Another process may have tuned it by now.
        const std::optional<RetuneReason> reason = reason_or_report(own);
        if (!reason) continue;
        if (workers.empty()) {
          store_guesses(builder, store_, problem_of(own));
          report(own, {});
          continue;
        }
        if (reason == RetuneReason::compiler) store_.forget_trials(own.key);
        const std::size_t index = lane % workers.size();
        const TuningContext context{store_, builder, workers[index], criteria_, options_.timeout};
        report(own, {.trials = tune_problem(context, problem_of(own), own.leader, stop_for(task)),
                     .measured_on = devices_[index].device->spec()});
      } catch (...) {
        next_ = tasks_.size();
        const std::scoped_lock lock(mutex_);
        if (!failure_) failure_ = std::current_exception();
        progressed_.notify_all();
      }
    }
  }

  void report(const Task& task, TuneResult result) {
    std::vector<std::string> names;
    for (const std::size_t job : task.jobs) names.push_back(jobs_[job].name);
    store_.put_names(task.key, names);
    store_.forget_miss(task.key);
    result.winners = store_.winners(task.key);
    const std::scoped_lock lock(mutex_);
    finished_.insert(task.key);
    progressed_.notify_all();
    summary_.trials += result.trials;
    for (const std::size_t job : task.jobs) {
      const bool repeat = job != task.jobs.front();
      summary_.results[job] = repeat ? TuneResult{true, 0, result.winners} : result;
      if (options_.progress) options_.progress(jobs_[job], summary_.results[job]);
    }
  }

  const Target& target_;
  const Compiler& compiler_;
  std::span<const WorkerDevice> devices_;
  Store& store_;
  std::span<const TuneJob> jobs_;
  const TuneOptions& options_;
  const AcceptanceCriteria criteria_;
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

TuneSummary tune(std::span<const WorkerDevice> devices, Store& store, std::span<const TuneJob> jobs,
                 const TuneOptions& options) {
  const Device& device = *devices.front().device;
  return Run(device.target(), device.compiler(), devices, store, jobs, options).run();
}

TuneSummary guess(const Target& target, const Compiler& compiler, Store& store,
                  std::span<const TuneJob> jobs, const TuneOptions& options) {
  return Run(target, compiler, {}, store, jobs, options).run();
}

}  // namespace maskforge
