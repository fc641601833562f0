#include "maskforge/patterns.h"
#include "support/catch.h"
#include "support/fixture.h"
#include "tuner/problem_features.h"

namespace maskforge::test {
namespace {

constexpr Shape kShape{256, 256};
constexpr Shape kBlock{16, 16};

Problem problem_of(const Mask& mask, i64 batch = 4, const LinearParameters& options = {}) {
  return {std::make_shared<Linear>(mask, options), batch};
}

Problem equal_rows(u64 seed) {
  return problem_of(patterns::equal_rows(kShape, kBlock, 0.25, seed));
}

bool are_alike(const Problem& a, const Problem& b) {
  const Target target = generic_target("sm_90a");
  return ProblemFeatures(Key::of(a, target), *a.operation)
      .is_like({Key::of(b, target), *b.operation});
}

}  // namespace

TEST_CASE("problems are alike if only the places of their blocks differ", "[tuner]") {
  const Problem first = equal_rows(1);
  const Mask second = equal_rows(2).operation->masks()[0];
  CHECK(are_alike(first, problem_of(second)));
  CHECK_FALSE(are_alike(first, problem_of(second, 8)));
  CHECK_FALSE(are_alike(first, problem_of(second, 4, {Epilogue{.bias = true}})));
  CHECK_FALSE(are_alike(first, problem_of(patterns::equal_rows(kShape, kBlock, 0.5))));
  CHECK_FALSE(are_alike(first, problem_of(patterns::block_diagonal(kShape, kBlock, 4))));
}

TEST_CASE_METHOD(Fixture, "like masks share one search, and each gets a checked kernel",
                 "[tuner]") {
  options.effort = Effort::normal;
  const std::vector<TuneJob> jobs{{"a", equal_rows(1)}, {"b", equal_rows(2)}, {"c", equal_rows(3)}};
  const auto run = [&](std::size_t count) { return tune_jobs(std::span(jobs).first(count)); };
  const TuneSummary first = run(2);
  CHECK(first.results[0].trials > 20);
  // A leader that is in the database already serves too.
  for (const TuneResult& result : {first.results[1], run(3).results[2]}) {
    CHECK(result.trials <= 7);
    REQUIRE(result.winners.size() == 2);
    CHECK(result.winners[0].config == first.results[0].winners[0].config);
    CHECK(result.winners[1].config == first.results[0].winners[1].config);
  }
  operation = std::dynamic_pointer_cast<const Linear>(jobs[2].problem.operation);
  CHECK(error(request({4}, MissPolicy::fail), 4) == kNoError);
  CHECK(run(3).trials == 0);
}

TEST_CASE_METHOD(Fixture, "a winner whose trials are gone leads no search", "[tuner]") {
  options.effort = Effort::normal;
  const std::vector<TuneJob> jobs{{"a", equal_rows(1)}, {"b", equal_rows(2)}, {"c", equal_rows(3)}};
  tune_jobs(std::span(jobs).first(1));
  Store::open_to_write(database)->forget_trials(Key::of(jobs[0].problem, device->target()));
  const std::vector<TuneResult> results = tune_jobs(jobs).results;
  CHECK(results[0].cached);
  CHECK(results[1].trials > 20);
  CHECK(results[2].trials <= 7);
}

TEST_CASE_METHOD(Fixture, "a search that was cut short does not settle its followers", "[tuner]") {
  options.effort = Effort::normal;
  options.budget_s = 0;
  const std::vector<TuneJob> jobs{{"a", equal_rows(1)}, {"b", equal_rows(2)}};
  const auto run = [&] { return tune_jobs(jobs); };
  tune_jobs(std::span(jobs).first(1));
  const TuneSummary hurried = run();
  for (const Winner& winner : hurried.results[1].winners) CHECK(winner.budget_s == 0);
  options.budget_s.reset();
  CHECK_FALSE(run().results[1].cached);
}

TEST_CASE_METHOD(Fixture, "the dense yardstick is the best of cuBLASLt's algorithms", "[tuner]") {
  options.effort = Effort::normal;
  tune({4});
  const auto trials = Store::open_to_read(database)->trials(
      Key::of({operation, 4}, device->target()), generator_version());
  CHECK(std::ranges::count_if(
            trials, [](const Trial& trial) { return contains(trial.config, "cublas"); }) == 6);
}

TEST_CASE_METHOD(Fixture, "a leader's failure ends the run", "[tuner]") {
  const Variable faulty("MASKFORGE_TEST_FAULT", "reject:kernels::");
  const std::vector<TuneJob> jobs{{"a", equal_rows(1)}, {"b", equal_rows(2)}};
  CHECK_CONTAINS(error_of<Error>([&] { tune_jobs(jobs); }), "no kernel worked");
}

}  // namespace maskforge::test
