#pragma once

#include "maskforge/library.h"
#include "maskforge/patterns.h"
#include "simulator/device.h"
#include "support/problems.h"
#include "support/scratch.h"
#include "tuner/tuner.h"

namespace maskforge::test {

// A small layer, a database and a simulated GPU.
struct Fixture {
  Scratch scratch;
  std::string database = scratch / "kernels.db";
  std::shared_ptr<SimulatedDevice> device = std::make_shared<SimulatedDevice>();
  std::shared_ptr<const Linear> operation =
      std::make_shared<Linear>(patterns::uniform({96, 64}, {32, 32}, 0.5), LinearParameters{});
  TuneOptions options{.effort = Effort::quick};
  std::vector<std::string> worker_command = simulated_worker();

  static std::vector<std::string> simulated_worker();
  Key key(i64 batch) const { return Key::of({operation, batch}, device->target()); }
  TuneSummary tune(const std::vector<i64>& batches) const;
  TuneSummary tune_jobs(std::span<const TuneJob> jobs) const;
  Library library(MissPolicy on_miss = MissPolicy::heuristic) const;
  // From a new library.
  LinearLayer request(std::vector<i64> batches, MissPolicy on_miss = MissPolicy::heuristic) const;
  std::string error(const LinearLayer& layer, i64 batch, const Placement& placement = {}) const;
  int compiles() const { return device->simulated_compiler.compiles; }
};

}  // namespace maskforge::test
