#pragma once

#include "cli/model.h"
#include "cli/output.h"
#include "runtime/engine/engine.h"
#include "tuner/tuner.h"

namespace maskforge::cli {

// The part of a run that is for one kind of device.
struct Campaign {
  Target target;
  std::vector<WorkerDevice> devices;  // none, if nothing is measured
  std::vector<Request> requests;
  TuneSummary summary;

  // Request by request, one for each of its batches.
  std::vector<TuneJob> jobs() const;
};

struct TuneReport {
  std::filesystem::path database;
  const Model& model;
  bool whole_model;  // whether the requests begin with all of the model's
  std::span<const Campaign> campaigns;
  double seconds;
};

// Shows, beside dense, the kernels that a request under the same rules will get.
void print_report(const TuneReport& report, bool json);

Json describe(const TuneJob& job, const Key& key);

double mean_density(std::span<const Mask> masks);

}  // namespace maskforge::cli
