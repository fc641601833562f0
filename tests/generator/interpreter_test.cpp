#include "maskforge/patterns.h"
#include "simulator/device.h"
#include "support/attention.h"
#include "support/catch.h"
#include "support/fine.h"
#include "support/selection.h"
#include "support/tokens.h"
#include "support/variants.h"

namespace maskforge::test {

TEST_CASE("every family's tables compute the product, at any batch", "[generator]") {
  const std::string family =
      GENERATE(from_range(families_taking(draw_linear, generic_target("sm_90a"))));
  const int seed = GENERATE_COPY(range(0, seeds(family == "panel" ? 100 : 30)));
  Random random(seed);
  const SimulatedDevice device;
  const Problem problem = draw_for(family, draw_linear, device.target(), random);
  const Linear& operation = linear_of(problem);
  const Config config = random_config(family, problem, device.target(), random);
  const Binding binding = pick(random, {Binding::baked, Binding::baked, Binding::live});
  const i64 batch = family == "panel" ? pick<i64>(random, {1, 37, 129, 300, 577})
                                      : pick<i64>(random, {1, 17, 67});
  CAPTURE(seed, describe(operation), problem.batch, config.to_json(), batch);
  CHECK(product_error(device, operation, compile(device, problem, config, binding), batch) ==
        kNoError);
}

TEST_CASE("the interpreter notices a changed table", "[generator]") {
  const SimulatedDevice device;
  const auto operation =
      std::make_shared<Linear>(patterns::uniform({64, 256}, {32, 32}, 0.5), LinearParameters{});
  const auto other =
      std::make_shared<Linear>(patterns::uniform({64, 256}, {32, 32}, 0.5, 1), LinearParameters{});
  for (const Config& config : best_configs({other, 64}, device.target())) {
    CAPTURE(config.to_json());
    const Program program = compile(device, {other, 64}, config, Binding::baked);
    CHECK_CONTAINS(product_error(device, *operation, program, 64), "should be");
  }
}

TEST_CASE("every family takes some of the tests' random problems", "[generator]") {
  const Target target = generic_target("sm_90a");
  std::vector<std::string> reached = families_taking(draw_linear, target);
  for (const auto& kind : live_families(target)) reached.push_back(kind.first);
  for (const auto& kind : attention_families(target)) reached.push_back(kind.first);
  std::ranges::move(families_taking(draw_tokens(AttentionPass::forward, 1e9), target),
                    std::back_inserter(reached));
  const Draw selections = [](Random& random) { return Problem{draw_selection(random)}; };
  std::ranges::move(families_taking(selections, target), std::back_inserter(reached));
  for (const Variant variant : kVariants)
    std::ranges::move(families_of(variant, target), std::back_inserter(reached));
  std::ranges::move(fine_families(Layout::bitmap, target), std::back_inserter(reached));
  for (const Family* family : families(target)) {
    CAPTURE(family->name());
    CHECK(std::ranges::count(reached, family->name()) > 0);
  }
}

}  // namespace maskforge::test
