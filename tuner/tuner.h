#pragma once

#include <functional>

#include "cache/store.h"
#include "runtime/device.h"
#include "tuner/search.h"

namespace maskforge {

struct TuneJob {
  std::string name;
  Problem problem;
};

struct TuneResult {
  bool cached = false;
  int trials = 0;
  std::vector<Winner> winners;  // fastest first
};

struct TuneOptions {
  std::vector<std::string> worker_command;
  Effort effort = Effort::normal;
  std::optional<double> budget_s;              // for the searches of all jobs together
  int compile_threads = 0;                     // 0 means one for each core
  std::chrono::duration<double> patience{60};  // before a candidate counts as hung
  // Called for one finished job at a time, from any thread.
  std::function<void(const TuneJob&, const TuneResult&)> progress;
};

struct TuneSummary {
  std::vector<TuneResult> results;  // one for each job
  int compiles = 0;
  int trials = 0;
};

// Tunes what the store lacks, equal problems once. With nothing to do it loads no compiler and
// starts no worker. After an error, all that was finished is in the store.
TuneSummary tune(const Device& device, Store& store, std::span<const TuneJob> jobs,
                 const TuneOptions& options);

}  // namespace maskforge
