#include "support/fixture.h"

#include "runtime/layers/internal.h"
#include "tuner/worker/worker.h"

namespace maskforge::test {

std::vector<std::string> Fixture::simulated_worker() {
  return {program_path("maskforge_simulated"), kWorkerCommand, "simulated"};
}

TuneSummary Fixture::tune(const std::vector<i64>& batches) const {
  std::vector<TuneJob> jobs;
  for (const i64 batch : batches) jobs.push_back({"layer", {operation, batch}});
  return tune_jobs(jobs);
}

TuneSummary Fixture::tune_jobs(std::span<const TuneJob> jobs) const {
  const std::array devices{WorkerDevice{device, worker_command}};
  return maskforge::tune(devices, *Store::open_to_write(database), jobs, options);
}

Library Fixture::library(MissPolicy on_miss) const {
  return Internal::library(
      std::make_shared<Engine>(device, LibraryOptions{.database = database, .on_miss = on_miss},
                               program_path("maskforge_simulated")));
}

LinearLayer Fixture::request(std::vector<i64> batches, MissPolicy on_miss) const {
  return library(on_miss).linear(operation->mask(), options_of(*operation, std::move(batches)));
}

std::string Fixture::error(const LinearLayer& layer, i64 batch, const Placement& placement) const {
  return product_error(*device, *operation, layer, batch, placement);
}

}  // namespace maskforge::test
