#include "support/catch.h"
#include "support/fixture.h"

namespace maskforge::test {
namespace {

std::vector<Trial> trials_of(const Fixture& fixture, i64 batch) {
  return Store::open_to_read(fixture.database)
      ->trials(Key::of({fixture.operation, batch}, fixture.device->target()), generator_version());
}

}  // namespace

TEST_CASE_METHOD(Fixture, "the fastest trial wins, and a second run does nothing", "[tuner]") {
  const TuneSummary first = tune({16});
  const std::vector<Trial> trials = trials_of(*this, 16);
  CHECK_FALSE(first.results[0].cached);
  CHECK(first.trials == std::ssize(trials));
  REQUIRE(first.results[0].winners.size() == 2);
  CHECK(first.results[0].winners[0].config == trials.at(0).config);
  CHECK(first.results[0].winners[1].layout == "dense");

  const std::string before = read_text(database);
  device->simulated_compiler.present = false;
  worker_command = {"/no/such/program"};
  const TuneSummary second = tune({16});
  CHECK(second.results[0].cached);
  CHECK(second.compiles + second.trials == 0);
  CHECK(read_text(database) == before);
}

TEST_CASE_METHOD(Fixture, "a bad candidate is recorded and rejected, and the search goes on",
                 "[tuner]") {
  const auto fault =
      GENERATE(std::pair("wrong", TrialStatus::wrong), std::pair("overrun", TrialStatus::wrong),
               std::pair("crash", TrialStatus::crashed), std::pair("hang", TrialStatus::hung),
               std::pair("reject", TrialStatus::failed));
  CAPTURE(fault.first);
  const Variable faulty("MASKFORGE_TEST_FAULT",
                        fmt::format("{}:templates/linear/stream.cuh", fault.first));
  if (fault.second == TrialStatus::hung) options.timeout = std::chrono::milliseconds(300);
  const TuneSummary summary = tune({4});
  for (const Winner& winner : summary.results[0].winners) CHECK(winner.family != "stream");
  int rejected = 0;
  for (const Trial& trial : trials_of(*this, 4)) {
    if (!contains(trial.config, "stream")) continue;
    ++rejected;
    CHECK(trial.status == fault.second);
    CHECK_FALSE(trial.time_us);
    CHECK_FALSE(trial.message.empty());
  }
  CHECK(rejected > 0);
  CHECK(error(request({4}, MissPolicy::fail), 4) == kNoError);
}

TEST_CASE_METHOD(Fixture, "a crash costs the problems beside it nothing", "[tuner]") {
  const Variable faulty("MASKFORGE_TEST_FAULT", "crash:templates/linear/stream.cuh");
  const std::vector<i64> batches{1, 2, 4, 8, 16, 32, 64, 128};
  tune(batches);
  int crashes = 0;
  for (const i64 batch : batches) {
    for (const Trial& trial : trials_of(*this, batch)) {
      const bool is_faulty = contains(trial.config, "stream");
      crashes += is_faulty ? 1 : 0;
      CHECK(trial.status == (is_faulty ? TrialStatus::crashed : TrialStatus::ok));
    }
    CHECK(error(request({batch}, MissPolicy::fail), batch) == kNoError);
  }
  CHECK(crashes > 3);
}

TEST_CASE_METHOD(Fixture, "a kernel that is wrong only when baked is never stored", "[tuner]") {
  const Variable faulty("MASKFORGE_TEST_FAULT", "wrong:__device__ const");
  CHECK_CONTAINS(error_of<Error>([&] { tune({4}); }), "no kernel worked");
  CHECK(Store::open_to_read(database)->entries().empty());
}

TEST_CASE_METHOD(Fixture, "chaining is dropped only where it loses clearly", "[tuner]") {
  const auto [cost, chains] =
      GENERATE(std::pair("0.9", true), std::pair("1.02", true), std::pair("1.2", false));
  CAPTURE(cost);
  const Variable chaining("MASKFORGE_TEST_CHAINING", cost);
  LinearParameters parameters;
  parameters.chained = true;
  operation = std::make_shared<Linear>(operation->mask(), parameters);
  CHECK(Config::from_json(tune({4}).results[0].winners.at(0).config).chains() == chains);
}

TEST_CASE_METHOD(Fixture, "an interrupted search resumes from its trials", "[tuner]") {
  options.effort = Effort::normal;
  const TuneSummary whole = tune({4});
  tamper(database,
         "DELETE FROM winners; DELETE FROM trials WHERE config IN (SELECT config FROM trials LIMIT "
         "3)");
  const TuneSummary resumed = tune({4});
  CHECK(whole.trials > 20);
  CHECK(resumed.trials == 3);
  CHECK(resumed.results[0].winners[0].config == whole.results[0].winners[0].config);
}

TEST_CASE_METHOD(Fixture, "more effort or more time searches on, and less does not", "[tuner]") {
  options.effort = Effort::normal;
  options.budget_s = 0;
  const TuneSummary hurried = tune({4});
  CHECK(hurried.trials == std::ssize(hurried.results[0].winners));
  CHECK(tune({4}).results[0].cached);
  options.budget_s.reset();
  CHECK(tune({4}).trials > 20);
  options.effort = Effort::quick;
  CHECK(tune({4}).results[0].cached);
}

TEST_CASE_METHOD(Fixture, "equal problems are tuned once, and keep all their names", "[tuner]") {
  const auto twin = std::make_shared<Linear>(operation->mask(), operation->options());
  const std::vector<TuneJob> jobs{{"a", {operation, 4}}, {"b", {twin, 4}}};
  int reported = 0;
  options.progress = [&](const TuneJob&, const TuneResult&) { ++reported; };
  const auto store = Store::open_to_write(database);
  const TuneSummary summary = tune_jobs(jobs);
  CHECK(reported == 2);
  CHECK(summary.trials == summary.results[0].trials);
  REQUIRE(store->entries().size() == 1);
  CHECK(store->entries()[0].names == std::vector<std::string>{"a", "b"});
}

TEST_CASE_METHOD(Fixture, "damaged winners are tuned again", "[tuner]") {
  tune({4});
  tamper(database, GENERATE("UPDATE binaries SET code = x'00'", "UPDATE winners SET effort = '?'",
                            "UPDATE winners SET config = '?'; UPDATE trials SET status = '?'"));
  CHECK_FALSE(tune({4}).results[0].cached);
  CHECK(request({4}, MissPolicy::fail).kernels()[0].origin == Origin::tuned);
}

TEST_CASE_METHOD(Fixture, "crashes that were the machine's do not stick", "[tuner]") {
  {
    const Variable faulty("MASKFORGE_TEST_FAULT", "crash:kernels::");
    CHECK_CONTAINS(error_of<Error>([&] { tune({4}); }), "crashed");
  }
  CHECK(tune({4}).results[0].winners.size() == 2);
}

TEST_CASE_METHOD(Fixture, "a narrower search keeps what a wider one found", "[tuner]") {
  options.effort = Effort::normal;
  const std::string best = tune({4}).results[0].winners[0].config;
  tamper(database, "DELETE FROM winners");
  options.effort = Effort::quick;
  CHECK(tune({4}).results[0].winners[0].config == best);
}

TEST_CASE_METHOD(Fixture, "a missing worker or compiler is one error", "[tuner]") {
  worker_command = {"/no/such/program"};
  CHECK_CONTAINS(error_of<Error>([&] { tune({4}); }), "cannot start /no/such/program");
  device->simulated_compiler.present = false;
  CHECK_CONTAINS(error_of<Error>([&] { tune({4}); }), "cannot load the simulated compiler");
}

TEST_CASE("the search climbs to an optimum that the estimates miss", "[tuner]") {
  std::vector<Candidate> candidates;
  for (int i = 0; i < 256; ++i) {
    Config config{"family", Layout::bsr, {}};
    config.set("a", i % 4).set("b", i / 4 % 4).set("c", i / 16 % 4).set("d", i / 64);
    candidates.push_back({config, 1.0 + i});
  }
  const Config& optimum = candidates.back().config;
  Search search(candidates, {}, Effort::normal);
  int tried = 0;
  for (auto round = search.next_round(); !round.empty(); round = search.next_round()) {
    for (const Config& config : round) search.record(config, 1 + distance(config, optimum));
    tried += static_cast<int>(round.size());
  }
  CHECK(search.ranking(Layout::bsr).front() == optimum);
  CHECK(tried < 128);
}

}  // namespace maskforge::test
