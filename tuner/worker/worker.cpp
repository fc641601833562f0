#include "tuner/worker/worker.h"

#include <cmath>
#include <future>
#include <thread>

#include "tuner/bench.h"
#include "tuner/worker/energy.h"
#include "tuner/worker/protocol.h"
#include "tuner/worker/throttle.h"

namespace maskforge {
namespace {

struct Timing {
  std::shared_ptr<const Executable> executable;
  std::unique_ptr<Replay> replay;
  std::vector<double> times;
};

double median(std::vector<double> values) {
  std::ranges::sort(values);
  return values[values.size() / 2];
}

// A CPU that is shared with other work changes its speed by more than candidates differ. This takes
// out of each round what slowed all of its times alike.
void level_rounds(std::span<Timing> timings, int rounds) {
  std::vector<double> paces(rounds);  // the mean logarithm of a round's times
  const auto timed = std::ranges::count_if(timings, [](auto& each) { return !each.times.empty(); });
  for (const Timing& each : timings) {
    for (std::size_t round = 0; round < each.times.size(); ++round) {
      paces[round] += std::log(each.times[round]) / static_cast<double>(timed);
    }
  }
  for (Timing& each : timings) {
    for (std::size_t round = 0; round < each.times.size(); ++round) {
      each.times[round] *= std::exp(median(paces) - paces[round]);
    }
  }
}

// For the same reason, a search on a CPU times each candidate interleaved with the first one of its
// layout, and scales its time to the pace at which that one first ran.
struct Baseline {
  Plan plan;
  std::shared_ptr<const Executable> executable;
  double time_us;
};

class PacedReplay final : public Replay {
 public:
  PacedReplay(std::unique_ptr<Replay> replay, Bench& bench, const Baseline& baseline)
      : replay_(std::move(replay)),
        pace_(bench.record(baseline.plan, *baseline.executable)),
        first_us_(baseline.time_us) {}

  double time_us() override { return replay_->time_us() * first_us_ / pace_->time_us(); }

 private:
  std::unique_ptr<Replay> replay_;
  std::unique_ptr<Replay> pace_;
  double first_us_;
};

void add_energies(std::span<const Timing> timings, std::span<Trial> trials) {
  std::vector<Replay*> replays;
  for (const Timing& each : timings) {
    if (each.replay) replays.push_back(each.replay.get());
  }
  const std::vector<Energy> energies = measure_energy(replays);
  auto energy = energies.begin();
  for (std::size_t i = 0; i < timings.size(); ++i) {
    if (timings[i].replay) trials[i].energy = *energy++;
  }
}

// The host's share of a bench, with the weights of the first layout already packed.
TestCase prepare(const Problem& problem) {
  TestCase test = problem.operation->test_case(problem.batch);
  if (!test.weights) return test;
  const Layout first = problem.operation->layouts().front();
  std::optional packed = test.weights(first);
  test.weights = [first, packed = std::move(packed),
                  pack = std::move(test.weights)](Layout layout) mutable {
    return layout == first && packed ? *std::exchange(packed, std::nullopt) : pack(layout);
  };
  return test;
}

class Server {
 public:
  explicit Server(const Device& device) : device_(device) {}

  Report handle(const Order& order) {
    for (const int bench : order.finished) {
      pending_.erase(bench);
      benches_.erase(bench);
      baselines_.erase(bench);
    }
    if (order.problem) start_bench(order.bench, *order.problem);
    if (!finish_bench(order.bench)) return {.preparing = true};
    Report report;
    try {
      report.trials = measure(benches_.at(order.bench), order);
    } catch (const NoEnergyCounter&) {
      throw;
    } catch (const Error& error) {
      // A fault stays with the context, and any other failure does not.
      const TrialStatus status = is_healthy() ? TrialStatus::failed : TrialStatus::crashed;
      report.trials.assign(order.programs.size(), {.status = status, .message = error.what()});
    }
    return report;
  }

 private:
  struct Pending {
    Problem problem;
    std::future<TestCase> test;
  };

  // A GPU measures for other problems meanwhile. On a CPU, that would spoil their times, and
  // several large references at once could exhaust the host's memory.
  void start_bench(int bench, const Problem& problem) {
    const bool alone = device_.target().is_cpu() || problem.operation->has_large_reference();
    const auto policy = alone ? std::launch::deferred : std::launch::async;
    pending_.try_emplace(bench, Pending{problem, std::async(policy, prepare, problem)});
  }

  bool finish_bench(int bench) {
    const auto found = pending_.find(bench);
    if (found == pending_.end()) return true;
    if (found->second.test.wait_for(std::chrono::seconds(0)) == std::future_status::timeout)
      return false;
    Pending ready = std::move(pending_.extract(found).mapped());
    benches_.try_emplace(bench, device_, ready.problem, ready.test.get());
    return true;
  }

  bool is_healthy() const {
    try {
      device_.synchronize();
      return true;
    } catch (const Error&) {
      return false;
    }
  }

  // Only finalists wait, or a search beside one of long kernels would mostly sleep.
  void wait_for_clock(std::span<const Trial> finalists) const {
    double fastest_us = HUGE_VAL;
    for (const Trial& each : finalists)
      fastest_us = std::min(fastest_us, each.time_us.value_or(HUGE_VAL));
    std::this_thread::sleep_until(throttle_.end_for(fastest_us));
  }

  std::vector<Trial> measure(Bench& bench, const Order& order) {
    std::vector<Trial> trials(order.programs.size());
    std::vector<Timing> timings(order.programs.size());
    for (std::size_t i = 0; i < timings.size(); ++i) {
      timings[i].executable = device_.load(order.programs[i]);
      const auto error = bench.find_error(order.programs[i].plan, *timings[i].executable, staging_);
      trials[i] = {.status = error ? TrialStatus::wrong : TrialStatus::ok,
                   .message = error.value_or("")};
    }
    std::map<Layout, Baseline>& baselines = baselines_[order.bench];
    // Only now, when no check can move the workspace any more.
    for (std::size_t i = 0; i < timings.size(); ++i) {
      if (trials[i].status != TrialStatus::ok) continue;
      timings[i].replay = bench.record(order.programs[i].plan, *timings[i].executable);
      const auto baseline = baselines.find(order.programs[i].plan.config.layout);
      if (order.cutoff_us > 0 && baseline != baselines.end()) {
        timings[i].replay =
            std::make_unique<PacedReplay>(std::move(timings[i].replay), bench, baseline->second);
      }
      trials[i].time_us = timings[i].replay->time_us();  // warms up
      if (order.cutoff_us > 0 && trials[i].time_us > order.cutoff_us) timings[i].replay.reset();
    }
    if (timings.size() > 1 && !order.energy) wait_for_clock(trials);
    for (int round = 0; round < order.replays; ++round) {
      for (Timing& each : timings) {
        if (each.replay) each.times.push_back(each.replay->time_us());
      }
    }
    const bool drifts = device_.target().is_cpu();
    if (drifts) level_rounds(timings, order.replays);
    for (std::size_t i = 0; i < timings.size(); ++i) {
      if (timings[i].times.empty()) continue;
      const Plan& plan = order.programs[i].plan;
      const double time_us = trials[i].time_us.emplace(median(timings[i].times));
      if (drifts) baselines.insert({plan.config.layout, {plan, timings[i].executable, time_us}});
      if (!drifts) throttle_.note(time_us, std::chrono::steady_clock::now());
    }
    if (order.energy) add_energies(timings, trials);
    return trials;
  }

  const Device& device_;
  std::map<int, Pending> pending_;
  std::map<int, Bench> benches_;
  std::map<int, std::map<Layout, Baseline>> baselines_;  // for each bench
  Bench::Staging staging_;
  Throttle throttle_;
};

}  // namespace

void serve_orders(Channel& channel, const Device& device) {
  Server server(device);
  while (const std::optional<Bytes> message = channel.receive()) {
    Report report;
    try {
      report = server.handle(decode_order(*message));
    } catch (const std::exception& error) {
      report.error = error.what();
    }
    channel.send(encode(report));
    if (std::ranges::count(report.trials, TrialStatus::crashed, &Trial::status) > 0) return;
  }
}

}  // namespace maskforge
