#pragma once

#include <functional>

#include "runtime/device.h"
#include "tuner/criteria.h"

namespace maskforge {

// A device, and the command that starts a worker on it.
struct WorkerDevice {
  std::shared_ptr<Device> device;
  std::vector<std::string> worker_command;
};

struct TuneJob {
  std::string name;
  Problem problem;
};

struct TuneResult {
  bool cached = false;
  int trials = 0;
  std::vector<Winner> winners;  // best first
  std::string measured_on;      // as Device::spec() names it; empty if nothing was
};

struct TuneOptions {
  Effort effort = Effort::normal;
  std::optional<double> budget_s;             // for the searches of all jobs together
  int compile_threads = 0;                    // 0 means one for each core
  std::chrono::duration<double> timeout{60};  // before a candidate counts as hung
  bool renew = false;                         // another compiler's winners do not count
  // Called for one finished job at a time, from any thread, after its winners are stored.
  std::function<void(const TuneJob&, const TuneResult&)> progress;
};

struct TuneSummary {
  std::vector<TuneResult> results;  // one for each job
  int compiles = 0;
  int trials = 0;
};

// Tunes what the store lacks, equal problems once. The worker devices have one kind of device, and
// share the jobs. With nothing to do it starts no worker, and loads no compiler unless it is to
// renew. After an error, all that was finished is in the store.
TuneSummary tune(std::span<const WorkerDevice> devices, Store& store, std::span<const TuneJob> jobs,
                 const TuneOptions& options);

// The same for a device that is not present: nothing runs, and the winners are unmeasured.
TuneSummary guess(const Target& target, const Compiler& compiler, Store& store,
                  std::span<const TuneJob> jobs, const TuneOptions& options);

}  // namespace maskforge
