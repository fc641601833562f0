#include "maskforge/patterns.h"
#include "simulator/device.h"
#include "support/catch.h"
#include "support/problems.h"

namespace maskforge::test {

TEST_CASE("every family's tables compute the product, at any batch", "[generator]") {
  const std::string family = GENERATE("panel", "strip", "mma", "stream", "gather", "fma", "cublas");
  const int seed = GENERATE_COPY(range(0, family == "panel" ? 100 : 30));
  Random random(seed);
  const SimulatedDevice device;
  const auto operation = random_linear(family, random);
  const Problem problem{operation, pick<i64>(random, {64, 128, 512, 4096})};
  const Config config = random_config(family, problem, device.target(), random);
  const Binding binding = pick(random, {Binding::baked, Binding::baked, Binding::live});
  const i64 batch = family == "panel" ? pick<i64>(random, {1, 37, 129, 300, 577})
                                      : pick<i64>(random, {1, 17, 67});
  CAPTURE(seed, describe(*operation), problem.batch, config.to_json(), batch);
  CHECK(product_error(device, *operation, compile(device, problem, config, binding), batch) ==
        kNoError);
}

TEST_CASE("the interpreter notices a changed table", "[generator]") {
  const std::string family = GENERATE("panel", "strip", "mma", "stream", "fma");
  const SimulatedDevice device;
  const auto operation =
      std::make_shared<Linear>(patterns::uniform({64, 256}, {32, 32}, 0.5), LinearParameters{});
  const auto other =
      std::make_shared<Linear>(patterns::uniform({64, 256}, {32, 32}, 0.5, 1), LinearParameters{});
  const std::vector<Candidate> candidates = all_candidates({operation, 64}, device.target());
  const auto best = std::ranges::find_if(candidates, [&](const Candidate& each) {
    return each.config.family == family && each.config.layout == Layout::bsr;
  });
  const Program program = compile(device, {other, 64}, best->config, Binding::baked);
  CHECK_CONTAINS(product_error(device, *operation, program, 64), "should be");
}

}  // namespace maskforge::test
