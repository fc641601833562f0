#include "tuner/worker/energy.h"

#include <nlohmann/json.hpp>

#include "runtime/engine/engine.h"
#include "support/site.h"
#include "tuner/bench.h"

namespace maskforge::test {

TEST_CASE_METHOD(Site, "the joules of a short window are those of a long one", "[gpu][energy]") {
  const std::shared_ptr<Device> device = open_device("cuda");
  const std::string file = scratch / "grid.npy";
  REQUIRE(run_maskforge({"mask", "make", "uniform", "--shape", "4096x4096", "--block", "64",
                         "--density", "0.25", "--to-grid", "-o", file})
              .status == 0);
  const Mask mask = Mask::load(file, {.block = {64, 64}, .grid = true});
  const Outcome outcome =
      run_maskforge({"tune", file, "--grid", "--block", "64", "--dtype", "bf16", "--batch", "4096",
                     "--objective", "energy", "--effort", "quick", "--db", database, "--json"});
  try {
    device->check_energy_counter();
  } catch (const NoEnergyCounter& error) {
    WARN("no energy was measured: " << error.what());
    CHECK_CONTAINS(outcome.err, "has no energy counter");
    CHECK(tuned_names().empty());
    return;
  }
  CAPTURE(outcome.out, outcome.err);
  REQUIRE(outcome.status == 0);
  const auto tuned = nlohmann::json::parse(outcome.out)["results"][0];
  const double tuned_joules = tuned.at("joules");
  CHECK(tuned_joules < tuned.at("dense_joules").get<double>());

  const auto operation =
      std::make_shared<Linear>(mask, LinearParameters{Resources{.objective = Objective::energy}});
  Engine engine(device, {.database = database, .on_miss = MissPolicy::fail}, {});
  const Kernel kernel = engine.resolve({operation, {4096}}).at(0).kernel;
  Bench bench(*device, {operation, 4096});
  const std::unique_ptr<Replay> replay = bench.record(kernel.main->plan, *kernel.main->executable);

  // Just two readings, so far apart that the counter's steps hardly matter.
  std::unique_ptr<Load> load = replay->sustain();
  const Load::Reading first = load->read_after(1);
  const Load::Reading last = load->read_after(3);
  load.reset();
  const double joules = (last.joules - first.joules) / (last.launches - first.launches);
  const std::vector<Energy> twice = measure_energy(std::array{replay.get(), replay.get()});
  WARN(fmt::format("mJ: {:.1f} over 3 s, {:.1f} and {:.1f} at {:.0f} W in windows, {:.1f} as tuned",
                   1e3 * joules, 1e3 * twice[0].joules, 1e3 * twice[1].joules, twice[0].watts,
                   1e3 * tuned_joules));
  CHECK(std::abs(twice[0].joules / twice[1].joules - 1) < 0.05);
  for (const double each : {twice[0].joules, tuned_joules})
    CHECK(std::abs(each / joules - 1) < 0.08);  // a step of 0.1 s is 3% of the long window
}

}  // namespace maskforge::test
