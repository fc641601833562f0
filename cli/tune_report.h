#pragma once

#include "cli/model.h"
#include "tuner/tuner.h"

namespace maskforge::cli {

void print_progress(std::size_t done, std::size_t total, const TuneJob& job,
                    const TuneResult& result);

struct TuneReport {
  Target target;
  std::filesystem::path database;
  const Model& model;
  std::span<const TuneJob> jobs;  // for each layer in turn, one for each of its batches
  const TuneSummary& summary;
  double seconds;
};

// Shows, beside dense, the kernels that a request under the same rules will get.
void print_report(const TuneReport& report, bool json);

// The time of the dense layout's winner.
std::optional<double> dense_time(std::span<const Winner> winners);

}  // namespace maskforge::cli
