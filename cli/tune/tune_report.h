#pragma once

#include "cli/model.h"
#include "runtime/engine/engine.h"
#include "tuner/tuner.h"

namespace maskforge::cli {

// The part of a run that is for one kind of device.
struct Campaign {
  Target target;
  std::vector<WorkerDevice> devices;  // none, if nothing is measured
  std::vector<Request> requests;
  TuneSummary summary;

  // For each request in turn, one for each of its batches.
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

struct CheckedJob {
  TuneJob job;
  Key key;
  std::optional<RetuneReason> reason;
  std::string explanation;
};

void print_check(const std::filesystem::path& database, std::span<const CheckedJob> jobs,
                 bool json);

double mean_density(std::span<const Mask> masks);

// The time of the dense layout's winner.
std::optional<double> dense_time(std::span<const Winner> winners);

}  // namespace maskforge::cli
