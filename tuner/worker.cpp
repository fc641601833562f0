#include "tuner/worker.h"

#include "tuner/bench.h"
#include "tuner/protocol.h"

namespace maskforge {
namespace {

struct Contestant {
  std::shared_ptr<const Executable> executable;
  std::unique_ptr<Replay> replay;
  std::vector<double> times;
};

class Server {
 public:
  explicit Server(const Device& device) : device_(device) {}

  Report handle(const Order& order) {
    for (const int bench : order.finished) benches_.erase(bench);
    if (order.problem) benches_.try_emplace(order.bench, device_, *order.problem);
    Report report;
    try {
      report.trials = measure(benches_.at(order.bench), order);
    } catch (const Error& error) {
      // A fault stays with the context, and any other failure does not.
      const TrialStatus status = is_healthy() ? TrialStatus::failed : TrialStatus::crashed;
      report.trials.assign(order.programs.size(), {.status = status, .message = error.what()});
    }
    return report;
  }

 private:
  bool is_healthy() const {
    try {
      device_.synchronize();
      return true;
    } catch (const Error&) {
      return false;
    }
  }

  std::vector<Trial> measure(Bench& bench, const Order& order) {
    std::vector<Trial> trials(order.programs.size());
    std::vector<Contestant> field(order.programs.size());
    for (std::size_t i = 0; i < field.size(); ++i) {
      field[i].executable = device_.load(order.programs[i]);
      const auto error = bench.find_error(order.programs[i].plan, *field[i].executable, staging_);
      trials[i] = {.status = error ? TrialStatus::wrong : TrialStatus::ok,
                   .message = error.value_or("")};
    }
    // Only now, when no check can move the workspace any more.
    for (std::size_t i = 0; i < field.size(); ++i) {
      if (trials[i].status != TrialStatus::ok) continue;
      field[i].replay = bench.record(order.programs[i].plan, *field[i].executable);
      trials[i].time_us = field[i].replay->time_us();  // warms up
      if (order.cutoff_us > 0 && trials[i].time_us > order.cutoff_us) field[i].replay.reset();
    }
    for (int round = 0; round < order.replays; ++round) {
      for (Contestant& each : field) {
        if (each.replay) each.times.push_back(each.replay->time_us());
      }
    }
    for (std::size_t i = 0; i < field.size(); ++i) {
      std::ranges::sort(field[i].times);
      if (!field[i].times.empty()) trials[i].time_us = field[i].times[field[i].times.size() / 2];
    }
    return trials;
  }

  const Device& device_;
  std::map<int, Bench> benches_;
  Bench::Staging staging_;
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
