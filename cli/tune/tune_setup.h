// What the commands that tune share: their flags, their devices and their progress.
#pragma once

#include "cli/flags.h"
#include "tuner/tuner.h"

namespace maskforge::cli {

struct SearchFlags : Command {
  std::string budget_help;
  const Text& effort = option("--effort", "LEVEL", all_names<Effort>() + "; normal by default");
  const Text& budget = option("--budget", "SECONDS", budget_help);
  const Text& jobs = option("-j,--jobs", "N", "Compiles at a time; one for each core by default");

  TuneOptions parse() const;
};

WorkerDevice open_worker_device(const Command& command, std::string_view spec);

struct DeviceFlags : Command {
  const Text& device = option("--device", "DEVICE", "One device: cpu, cuda or cuda:N");
  const Text& devices = option("--devices", "all|DEVICE,...",
                               "Several devices at once; all is every GPU, else the CPU");

  bool given() const { return device || devices; }
  // Without either flag, the default device, or all.
  std::vector<WorkerDevice> open(bool all_by_default = false) const;
};

// A job's name, with its operation where a layer has several.
std::string label_of(const TuneJob& job);

// For TuneOptions::progress. It prints a line on standard error for each job that was not cached,
// as prose or as JSON. Its copies count together.
std::function<void(const TuneJob&, const TuneResult&)> progress_printer(std::size_t jobs,
                                                                        bool json);

}  // namespace maskforge::cli
