#include "support/attention.h"

#include "maskforge/patterns.h"
#include "simulator/device.h"
#include "support/catch.h"

namespace maskforge::test {

TEST_CASE("attention's tables give the reference's results", "[generator][attention]") {
  const auto kind = GENERATE(from_range(attention_families()));
  const int seed = GENERATE(range(0, 10));
  const SimulatedDevice device("sm_90a");
  Random random(seed);
  const auto chosen =
      random_attention_config(kind.first, kind.second, device.target(), 170, random);
  const auto& operation = dynamic_cast<const Attention&>(*chosen.first.operation);
  CAPTURE(seed, describe(operation), chosen.second.to_json());
  const Program program =
      compile(device, chosen.first, chosen.second, pick(random, {Binding::baked, Binding::live}));
  CHECK(attention_error(device, operation, program, random) == kNoError);
  if (!operation.is_live()) return;

  const auto other = with_other_masks(operation, random);
  const Plan plan = make_plan({other, 1}, device.target(), chosen.second, Binding::live);
  CHECK(run_alike(plan, program.plan));
  const auto executable = device.load(program);
  executable->replace_tables(plan);
  CHECK(attention_error(device, *other, plan, *executable, random) == kNoError);
}

TEST_CASE("the longest rows of every head start first", "[generator][attention]") {
  const Mask mask = patterns::longformer({16384, 16384}, {128, 128}, 256, 128);
  const Problem problem{std::make_shared<Attention>(
      AttentionPass::forward, std::vector{mask}, AttentionParameters{.heads = 8, .key_heads = 8})};
  const Target target = generic_target("sm_90a");
  const Config config = all_candidates(problem, target).front().config;
  REQUIRE(config.number("tile") == 128);
  const std::vector<u32> order = make_plan(problem, target, config, Binding::live).tables.at(0);
  CHECK(std::vector(order.begin(), order.begin() + 8) ==
        std::vector<u32>{0, 128, 256, 384, 512, 640, 768, 896});
}

}  // namespace maskforge::test
