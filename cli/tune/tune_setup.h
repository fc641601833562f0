// What the commands that tune share: their flags, their devices and their progress.
#pragma once

#include "cli/flags.h"
#include "tuner/tuner.h"

namespace maskforge::cli {

struct SearchFlags {
  Text effort;
  Text budget;
  Text jobs;

  void add_to(const Command& command, const std::string& budget_help);
  TuneOptions parse() const;
};

WorkerDevice open_worker_device(const Environment& environment, std::string_view spec);

struct DeviceFlags {
  Text device;
  Text devices;

  void add_to(const Command& command);
  bool given() const { return device || devices; }
  std::vector<WorkerDevice> open(const Environment& environment) const;
};

// A job's name, with its operation where a layer has several.
std::string label_of(const TuneJob& job);

// For TuneOptions::progress. It prints a line on standard error for each job that was not cached,
// as prose or as JSON. Its copies count together.
std::function<void(const TuneJob&, const TuneResult&)> progress_printer(std::size_t jobs,
                                                                        bool json);

}  // namespace maskforge::cli
