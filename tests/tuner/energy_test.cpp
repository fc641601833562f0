#include "tuner/worker/energy.h"

#include <nlohmann/json.hpp>

#include "simulator/energy.h"
#include "support/fixture.h"
#include "support/site.h"

namespace maskforge::test {
namespace {

using nlohmann::json;

bool is_near(double value, double expected, double share = 0.01) {
  return std::abs(value - expected) <= share * expected;
}

struct Frugal : Fixture {
  std::shared_ptr<const Linear> fast = operation;

  void aim_at_energy(u64 seed = 0) {
    const Mask mask = seed == 0 ? fast->mask() : patterns::uniform({512, 512}, {32, 32}, 0.5, seed);
    operation =
        std::make_shared<Linear>(mask, LinearParameters{Resources{.objective = Objective::energy}});
  }

  KernelInfo kernel(Objective objective, MissPolicy on_miss = MissPolicy::fail) const {
    return library(on_miss)
        .linear(operation->mask(), {.batches = {16}, .objective = objective})
        .kernels()
        .at(0);
  }
};

struct EnergySite : Site {
  Words energy{"--objective", "energy"};

  static json json_of(const Words& words) {
    return json::parse(output_of(words + Words{"--json"}));
  }

  // The simulated dense kernel takes 12 mJ, and the others 6 mJ at 10 us and less if slower.
  static void check_figures(const json& fields) {
    CAPTURE(fields.dump());
    const double us = fields.at("time_us");
    CHECK(is_near(fields.at("joules"), 0.06 / us));
    CHECK(is_near(fields.at("watts"), 6e4 / us / us));
    CHECK(is_near(fields.at("dense_joules"), 0.012));
    CHECK(fields.at("dense_watts") > 0);
  }
};

}  // namespace

TEST_CASE("a short window on a coarse counter is accurate", "[tuner][energy]") {
  SimulatedBoard board{.period = GENERATE(0.02, 0.033, 0.1, 0.101, 0.5),
                       .stall_every = GENERATE(0, 37),
                       .seconds = GENERATE(0.0, 0.041, 0.099)};
  const double us = GENERATE(3.0, 200.0, 4e5);
  CAPTURE(board.period, board.stall_every, board.seconds, us);
  SimulatedReplay hot(board, us, 690);
  SimulatedReplay cool(board, 2 * us, 150);
  const std::vector<Energy> energies = measure_energy(std::array<Replay*, 2>{&hot, &cool});
  CHECK(is_near(energies[0].watts, 690));
  CHECK(is_near(energies[0].joules, 690 * us / 1e6));
  CHECK(is_near(energies[1].watts, 150));
  CHECK(is_near(energies[1].joules, 300 * us / 1e6));
}

TEST_CASE("a board that warms up favours no place in the order", "[tuner][energy]") {
  SimulatedBoard board{.drift = 0.05};
  SimulatedReplay same(board, 100, 500);
  const std::vector<Replay*> replays(4, &same);
  const std::vector<Energy> energies = measure_energy(replays);
  CHECK(board.seconds < 4);
  for (const Energy& each : energies) CHECK(is_near(each.joules, energies[0].joules, 0.005));
}

TEST_CASE_METHOD(Frugal, "the winners for energy are kept apart from the fastest",
                 "[tuner][energy]") {
  options.effort = Effort::normal;
  const Winner fastest = tune({16}).results[0].winners.at(0);
  CHECK_FALSE(fastest.energy);
  CHECK_CONTAINS(error_of<MissError>([&] { kernel(Objective::energy); }), "objective");
  CHECK(kernel(Objective::energy, MissPolicy::heuristic).origin == Origin::borrowed);

  aim_at_energy();
  const Winner frugal = tune({16}).results[0].winners.at(0);
  REQUIRE(frugal.energy);
  CHECK(frugal.time_us > fastest.time_us);
  CHECK(frugal.energy->joules < 0.06 / *fastest.time_us);
  CHECK(tune({16}).results[0].cached);
  CHECK(kernel(Objective::time).time_us == fastest.time_us);
  CHECK(kernel(Objective::energy).time_us == frugal.time_us);
}

TEST_CASE_METHOD(Frugal, "a request for energy picks its layout by joules", "[tuner][energy]") {
  const Variable dense("MASKFORGE_TEST_DENSE_WINS", "1");
  tune({16});
  CHECK(kernel(Objective::time).layout == "dense");
  aim_at_energy();
  const KernelInfo tuned = kernel(Objective::energy, MissPolicy::tune);
  CHECK(tuned.layout == "bsr");
  CHECK(tuned.time_us >= 10);
  CHECK(Store::open_to_read(database)->winners(key(16)).at(0).layout == "bsr");
}

TEST_CASE_METHOD(Frugal, "a like problem takes over the winner for energy", "[tuner][energy]") {
  std::vector<TuneJob> jobs;
  for (const u64 seed : {1, 2}) {
    aim_at_energy(seed);
    jobs.push_back({std::to_string(seed), {operation, 1}});
  }
  const std::vector<TuneResult> results = tune_jobs(jobs).results;
  CHECK(results[1].trials < results[0].trials);
  const std::string fastest = Store::open_to_read(database)->trials(key(1)).at(0).config;
  CHECK(results[1].winners.at(0).config != fastest);
  for (const Winner& winner : results[1].winners) CHECK(winner.energy);
}

TEST_CASE_METHOD(Frugal, "a merge keeps the least energy, and damage to that is noticed",
                 "[tuner][energy]") {
  aim_at_energy();
  const Winner stored = tune({16}).results[0].winners.at(0);
  Winner faster = stored;
  faster.time_us = 1;
  faster.energy = Energy{1, 700};
  CHECK(best_winners({&faster, 1}, {&stored, 1}) == std::vector{stored});
  CHECK(best_winners({&stored, 1}, {&faster, 1}) == std::vector{stored});

  tamper(database, GENERATE("UPDATE energy SET joules = joules / 2", "UPDATE energy SET watts = 0",
                            "DROP TABLE energy"));
  CHECK(kernel(Objective::energy, MissPolicy::heuristic).origin == Origin::recompiled);
  const TuneResult renewed = tune({16}).results[0];
  CHECK_FALSE(renewed.cached);
  CHECK(renewed.winners.at(0).energy);
}

TEST_CASE_METHOD(EnergySite, "the commands give joules and watts against dense",
                 "[tuner][energy]") {
  CHECK_FALSE(json_of(tune({5}, "1"))["results"][0].contains("joules"));
  CHECK_CONTAINS(output_of(tune({5}, "1") + energy), "dense mJ");
  check_figures(json_of(tune({5}, "1") + energy)["results"][0]);
  check_figures(json_of(
      Words{"explain", layer(5), "--block", "4", "--batch", "1", "--db", database} + energy));
  check_figures(json_of(db({"show", "2"}))[0]["winners"][0]);
  CHECK_CONTAINS(output_of(db({"show", "2"})), "dense_watts");
  CHECK_CONTAINS(output_of(db({"list"})), "dense mJ");
  CHECK_CONTAINS(output_of(run(5) + energy), "tuned");
  CHECK(is_right(5));

  const json before = json_of(db({"list", "--op", "objective"})).at(0);
  CHECK_CONTAINS(output_of(db({"export", "--format", "csv"})), before["joules"].dump());
  output_of(db({"export", "-o", scratch / "shipped.db"}));
  database = scratch / "merged.db";
  output_of(db({"merge", scratch / "shipped.db"}));
  output_of(db({"prune"}));
  output_of(db({"verify"}));
  CHECK(json_of(db({"list", "--op", "objective"})).at(0) == before);
  CHECK(json_of(db({"stats"}))["version"] == 1);
}

TEST_CASE_METHOD(EnergySite, "a manifest asks for energy, of any operation", "[tuner][energy]") {
  scratch.write("local.txt", "1 0\n1 1\n");
  const std::string manifest = scratch.write("model.json", R"({
    "defaults": {"objective": "energy", "grid": true, "block": 64, "batches": [1]},
    "layers": [{"name": "a", "op": "attention", "masks": ["local.txt"], "head_size": 64},
               {"name": "b", "file": "local.txt", "objective": "time"}]})");
  const json results = json_of(tune(Words{manifest}))["results"];
  CHECK(results[0]["joules"] > 0);
  CHECK(results[0]["dense_joules"].is_null());
  CHECK_FALSE(results[1].contains("joules"));
}

TEST_CASE_METHOD(EnergySite, "without a counter nothing is tuned", "[tuner][energy]") {
  const Variable counter("MASKFORGE_TEST_COUNTER", "none");
  const Outcome outcome = run_simulated(tune({5}, "1") + energy);
  CHECK(outcome.status == 1);
  CHECK_CONTAINS(outcome.err, "cuda:0 has no energy counter");
  output_of(run(5) + energy);
  CHECK(is_right(5));
  CHECK_CONTAINS(run_simulated(serve() + Words{"--once"}).out, "has no energy counter");
  CHECK_FALSE(Store::open_to_read(database)->has_tuning());
}

TEST_CASE_METHOD(EnergySite, "a counter that stands still is no kernel's fault",
                 "[tuner][energy]") {
  const Variable counter("MASKFORGE_TEST_COUNTER", "stuck");
  CHECK_CONTAINS(run_simulated(tune({5}, "1") + energy).err, "the energy counter stood still");
  CHECK(tuned_names().empty());
  const auto store = Store::open_to_read(database);
  for (const Trial& trial : store->trials(store->keys().at(0)))
    CHECK(trial.status == TrialStatus::ok);
}

}  // namespace maskforge::test
