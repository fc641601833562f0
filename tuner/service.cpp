#include "tuner/service.h"

#include "cache/claim.h"
#include "tuner/leaders.h"
#include "tuner/problem_tuner.h"

namespace maskforge {
namespace {

using Clock = Deadline::clock;

constexpr std::chrono::seconds kFirstRest{60};
constexpr std::chrono::hours kLongestRest{6};

class Service {
 public:
  Service(const std::filesystem::path& database, std::span<const Station> stations,
          const ServiceOptions& options, std::stop_token stop)
      : database_(database), stations_(stations), options_(options), stop_(std::move(stop)) {}

  i64 run() {
    {
      std::vector<std::jthread> threads;
      for (const Station& each : stations_) threads.emplace_back([this, &each] { attend(each); });
    }
    return failures_;
  }

 private:
  // Lives while a station has work, so that its jobs share compiles and searches, and an idle
  // service holds no memory on the device.
  struct Shift {
    Shift(const Station& station, int threads, const std::stop_token& stop)
        : builder(station.device->target(), station.device->compiler(), threads),
          worker(station.worker_command, builder.cores(), stop) {}

    Builder builder;
    WorkerClient worker;
    Leaders leaders;
  };

  struct Rest {
    Deadline until;
    Clock::duration length{};
  };

  void attend(const Station& station) {
    std::optional<Shift> shift;
    std::string trouble;
    while (!stop_.stop_requested()) {
      try {
        const bool worked = take_job(station, shift);
        trouble.clear();
        if (worked) continue;
      } catch (const std::exception& error) {
        const std::scoped_lock lock(mutex_);
        if (std::exchange(trouble, error.what()) != error.what()) options_.note(trouble);
        ++failures_;
      }
      shift.reset();
      if (options_.once) return;
      std::unique_lock lock(mutex_);
      idle_.wait_for(lock, stop_, options_.poll, [] { return false; });
    }
  }

  // The file is opened anew each time, since it may have been replaced.
  bool take_job(const Station& station, std::optional<Shift>& shift) {
    const std::unique_ptr<Store> store = Store::open_to_write(database_);
    for (const Key& key : store->missed_keys()) {
      if (!is_wanted(station, key)) continue;
      const std::unique_ptr<Claim> claim = Claim::take(database_, key);
      if (!claim || is_resting(key)) continue;
      const Record record = store->record(key);
      if (!record.miss) continue;  // its last holder finished it
      if (!shift) shift.emplace(station, options_.tuning.compile_threads, stop_);
      finish(do_job(station, *shift, *store, record));
      return true;
    }
    return false;
  }

  // Says once for each kind of device that no station can tune for it.
  bool is_wanted(const Station& station, const Key& key) {
    const auto serves = [&](const Station& each) { return key.is_for(each.device->target()); };
    if (std::ranges::none_of(stations_, serves)) {
      const std::scoped_lock lock(mutex_);
      if (strangers_.insert(key.device_text()).second)
        options_.note(fmt::format("the misses of {} wait for such a device", key.device_text()));
    }
    return serves(station);
  }

  bool is_resting(const Key& key) {
    const std::scoped_lock lock(mutex_);
    const auto rest = rests_.find(key);
    return rest != rests_.end() && (options_.once || Clock::now() < rest->second.until);
  }

  JobReport do_job(const Station& station, Shift& shift, Store& store, const Record& record) {
    const Deadline began = Clock::now();
    const TuneOptions& tuning = options_.tuning;
    const Workshop workshop{store, shift.builder, shift.worker,
                            Standard{tuning.effort, tuning.budget_s}, tuning.patience};
    JobReport job{record.key, record.names, record.miss->requests, station.device->spec()};
    try {
      const bool flawed = find_flaw(record, workshop.standard).has_value();
      if (flawed) {
        const Problem problem = problem_of(record);
        const std::optional<Key> leader = shift.leaders.find(record.key, *problem.operation);
        job.trials = tune_problem(workshop, problem, leader, after(began, tuning.budget_s));
        if (!leader && tuning.effort != Effort::exhaustive)
          shift.leaders.add(record.key, *problem.operation);
      }
      store.forget_miss(record.key);
      job.winners = store.winners(record.key);
      job.status = flawed ? JobStatus::tuned : JobStatus::cached;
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
      Rest& rest = rests_[job.key];
      rest.length = std::clamp<Clock::duration>(2 * rest.length, kFirstRest, kLongestRest);
      rest.until = Clock::now() + rest.length;
      ++failures_;
    } else {
      rests_.erase(job.key);
    }
    options_.report(job);
  }

  const std::filesystem::path& database_;
  std::span<const Station> stations_;
  const ServiceOptions& options_;
  std::stop_token stop_;
  std::mutex mutex_;
  std::condition_variable_any idle_;
  std::map<Key, Rest> rests_;  // of the jobs that failed
  std::set<std::string> strangers_;
  i64 failures_ = 0;
};

}  // namespace

i64 serve(const std::filesystem::path& database, std::span<const Station> stations,
          const ServiceOptions& options, const std::stop_token& stop) {
  return Service(database, stations, options, stop).run();
}

}  // namespace maskforge
