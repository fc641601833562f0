#include "tuner/service.h"

#include "cache/claim.h"
#include "tuner/problem_features.h"
#include "tuner/problem_tuner.h"

namespace maskforge {
namespace {

using Clock = Deadline::clock;

constexpr std::chrono::seconds kMinBackoff{60};
constexpr std::chrono::hours kMaxBackoff{6};

class Service {
 public:
  Service(const std::filesystem::path& database, std::span<const WorkerDevice> devices,
          const ServiceOptions& options, std::stop_token stop)
      : database_(database), devices_(devices), options_(options), stop_(std::move(stop)) {}

  i64 run() {
    {
      std::vector<std::jthread> threads;
      for (const WorkerDevice& each : devices_)
        threads.emplace_back([this, &each] { serve_on(each); });
    }
    return failures_;
  }

 private:
  // Lives while a worker device has work, so that its jobs share compiles and searches, and an idle
  // service holds no memory on the device.
  struct Session {
    Session(const WorkerDevice& worker_device, int threads, const std::stop_token& stop)
        : builder(worker_device.device->target(), worker_device.device->compiler(), threads),
          worker(worker_device.worker_command, builder.cores(), stop) {}

    Builder builder;
    WorkerClient worker;
    Leaders leaders;
  };

  struct Backoff {
    Deadline until;
    Clock::duration length{};
  };

  void serve_on(const WorkerDevice& worker_device) {
    std::optional<Session> session;
    std::string trouble;
    while (!stop_.stop_requested()) {
      try {
        const bool worked = take_job(worker_device, session);
        trouble.clear();
        if (worked) continue;
      } catch (const std::exception& error) {
        const std::scoped_lock lock(mutex_);
        if (std::exchange(trouble, error.what()) != error.what()) options_.note(trouble);
        ++failures_;
      }
      session.reset();
      if (options_.once) return;
      std::unique_lock lock(mutex_);
      idle_.wait_for(lock, stop_, options_.poll, [] { return false; });
    }
  }

  // The file is opened anew each time, since it may have been replaced.
  bool take_job(const WorkerDevice& worker_device, std::optional<Session>& session) {
    const std::unique_ptr<Store> store = Store::open_to_write(database_);
    for (const Key& key : store->missed_keys()) {
      if (!is_wanted(worker_device, key)) continue;
      const std::unique_ptr<Claim> claim = Claim::take(database_, key);
      if (!claim || is_backing_off(key)) continue;
      const Record record = revalidated_record(*store, key);
      if (!record.miss) continue;  // its last holder finished it
      if (!session) session.emplace(worker_device, options_.tuning.compile_threads, stop_);
      finish(do_job(worker_device, *session, *store, record));
      return true;
    }
    return false;
  }

  // Says once for each kind of device that no worker device can tune for it.
  bool is_wanted(const WorkerDevice& worker_device, const Key& key) {
    const auto serves = [&](const WorkerDevice& each) { return key.is_for(each.device->target()); };
    if (std::ranges::none_of(devices_, serves)) {
      const std::scoped_lock lock(mutex_);
      if (unserved_.insert(key.device_text()).second)
        options_.note(fmt::format("the misses of {} wait for such a device", key.device_text()));
    }
    return serves(worker_device);
  }

  bool is_backing_off(const Key& key) {
    const std::scoped_lock lock(mutex_);
    const auto backoff = backoffs_.find(key);
    return backoff != backoffs_.end() && (options_.once || Clock::now() < backoff->second.until);
  }

  JobReport do_job(const WorkerDevice& worker_device, Session& session, Store& store,
                   const Record& record) {
    const Deadline began = Clock::now();
    const TuneOptions& tuning = options_.tuning;
    const TuningContext context{store, session.builder, session.worker,
                                AcceptanceCriteria{tuning.effort, tuning.budget_s}, tuning.timeout};
    JobReport job{record.key, record.names, record.miss->requests, worker_device.device->spec()};
    try {
      const bool needs_tuning = retune_reason(record, context.criteria).has_value();
      if (needs_tuning) {
        check_objective(record.key, *worker_device.device);
        const Problem problem = problem_of(record);
        const std::optional<Key> leader = session.leaders.find(record.key, *problem.operation);
        job.trials = tune_problem(context, problem, leader, after(began, tuning.budget_s));
        if (!leader && tuning.effort != Effort::exhaustive)
          session.leaders.add(record.key, *problem.operation);
      }
      store.forget_miss(record.key);
      job.winners = store.winners(record.key);
      job.status = needs_tuning ? JobStatus::tuned : JobStatus::cached;
    } catch (const Stopped&) {
      job.status = JobStatus::stopped;
    } catch (const std::exception& error) {
      job.error = error.what();
    }
    job.seconds = std::chrono::duration<double>(Clock::now() - began).count();
    return job;
  }

  void finish(const JobReport& job) {
    const std::scoped_lock lock(mutex_);
    if (job.status == JobStatus::failed) {
      Backoff& backoff = backoffs_[job.key];
      backoff.length = std::clamp<Clock::duration>(2 * backoff.length, kMinBackoff, kMaxBackoff);
      backoff.until = Clock::now() + backoff.length;
      ++failures_;
    } else {
      backoffs_.erase(job.key);
    }
    options_.report(job);
  }

  const std::filesystem::path& database_;
  std::span<const WorkerDevice> devices_;
  const ServiceOptions& options_;
  std::stop_token stop_;
  std::mutex mutex_;
  std::condition_variable_any idle_;
  std::map<Key, Backoff> backoffs_;  // of the jobs that failed
  std::set<std::string> unserved_;
  i64 failures_ = 0;
};

}  // namespace

i64 serve(const std::filesystem::path& database, std::span<const WorkerDevice> devices,
          const ServiceOptions& options, const std::stop_token& stop) {
  return Service(database, devices, options, stop).run();
}

}  // namespace maskforge
