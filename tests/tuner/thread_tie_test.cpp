#include "tuner/worker/thread_tie.h"

#include "generator/cpu/threads.h"
#include "maskforge/patterns.h"
#include "problem/ops/linear.h"
#include "support/catch.h"

namespace maskforge::test {
namespace {

std::vector<Candidate> candidates_for(i64 size, i64 batch) {
  const auto operation = std::make_shared<Linear>(
      patterns::uniform({size, size}, {4, 4}, 0.25),
      LinearParameters{Arithmetic{.dtype = DType::f32}, Resources{.threads = 2}});
  return all_candidates({operation, batch}, generic_target("x86-64-v4"));
}

Config best_on(int threads, const std::vector<Candidate>& candidates) {
  const auto found = std::ranges::find_if(candidates, [&](const Candidate& each) {
    return each.config.layout == Layout::bsr && each.config.number("threads") == threads;
  });
  REQUIRE(found != candidates.end());
  return found->config;
}

}  // namespace

TEST_CASE("a large layer's leader on one thread meets its twin on two", "[tuner]") {
  const std::vector<Candidate> candidates = candidates_for(2048, GENERATE(1, 256));
  const Config leader = best_on(1, candidates);
  const Config twin = twin_with_more_threads(candidates, leader).value_or(leader);
  CHECK(twin.number("threads") == 2);
  CHECK(cpu::differ_only_in_threads(twin, leader));
  CHECK_FALSE(twin_with_more_threads(candidates, best_on(2, candidates)));
}

TEST_CASE("a small layer's threads are left to the measurement", "[tuner]") {
  const std::vector<Candidate> candidates = candidates_for(GENERATE(32, 256), 1);
  CHECK_FALSE(twin_with_more_threads(candidates, best_on(GENERATE(1, 2), candidates)));
}

}  // namespace maskforge::test
