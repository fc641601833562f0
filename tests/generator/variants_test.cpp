#include "support/variants.h"

#include "maskforge/patterns.h"
#include "simulator/device.h"
#include "support/catch.h"

namespace maskforge::test {

TEST_CASE("the tables of gates, experts and quantized weights compute the product", "[generator]") {
  const Variant variant = GENERATE(from_range(kVariants));
  const SimulatedDevice device;
  for (const std::string& family : families_of(variant, device.target())) {
    for (int seed = 0; seed < seeds(12); ++seed) {
      Random random(seed);
      const VariantCase each = random_variant(family, variant, device.target(), random);
      const i64 batch = pick<i64>(random, {1, 17, 67});
      CAPTURE(seed, each.description, batch);
      CHECK(variant_error(device, *each.problem.operation,
                          compile(device, each.problem, each.config, each.binding), batch,
                          random) == kNoError);
    }
  }
}

TEST_CASE("a rotating epilogue takes any slots, and leaves misaligned operands to the fallback",
          "[generator][fused]") {
  const SimulatedDevice device;
  const std::string family = GENERATE("panel", "strip", "stream");
  const Layout layout = GENERATE(Layout::bsr, Layout::dense);
  const auto [problem, config, binding, description] =
      rotating_case(family, layout, device.target());
  CAPTURE(description);
  const Program program = compile(device, problem, config, binding);
  CHECK(slots_error(device, *problem.operation, program, 13) == kNoError);

  const Candidates candidates = all_candidates(problem, device.target());
  const Plan fallback =
      make_plan(problem, device.target(), fallback_config(candidates, layout), Binding::live);
  CHECK(pass_error(device, *problem.operation, fallback,
                   *device.load(compile(device, problem, fallback.config, Binding::live)), 13,
                   {.offset = 1, .padding = 1}) == kNoError);
  PlacedProduct product(device, dynamic_cast<const Linear&>(*problem.operation), 13);
  const Call aligned = product.call(layout);
  CHECK(program.plan.accepts(aligned));
  std::vector<Call> others{aligned};
  others.back().scalars[Linear::kRopeStride] += 4;
  for (const int buffer : {Linear::kY, Linear::kCos, Linear::kSin, Linear::kQWeight,
                           Linear::kKWeight, Linear::kKeyCache, Linear::kValueCache}) {
    others.emplace_back(aligned).buffers.at(buffer) =
        static_cast<const char*>(aligned.buffers.at(buffer)) + 8;
  }
  for (const Call& call : others) {
    CHECK(!program.plan.accepts(call));
    CHECK(fallback.accepts(call));
  }
}

TEST_CASE("the fallback of a deferred norm takes any address", "[generator][fused]") {
  const Target target = generic_target("sm_90a");
  for (int seed = 0; seed < seeds(12); ++seed) {
    Random random(seed);
    const VariantCase each = random_variant("mma", Variant::deferred, target, random);
    CAPTURE(each.description);
    const Config config = fallback_config(all_candidates(each.problem, target), each.config.layout);
    CHECK(make_plan(each.problem, target, config, Binding::live).requirements.empty());
  }
}

TEST_CASE("a grid has as many tiles of tokens as any routing needs, and no more", "[generator]") {
  const std::vector<Mask> parts(5, patterns::uniform({16, 16}, {16, 16}, 1));
  const Problem problem{
      std::make_shared<Linear>(parts, LinearParameters{Grouping{.experts = 5}}, false), 16};
  const Target target = generic_target("sm_80");
  Random random(1);
  const Config config = random_config("mma", problem, target, random);
  REQUIRE(config.number("tokens") == 16);
  const Plan plan = make_plan(problem, target, config, Binding::baked);
  const auto tiles = [&](i64 batch) {
    const auto& grid = plan.kernels().at(0)->grid;
    return grid[1].in({.scalars = {batch}}) * grid[2].in({.scalars = {batch}});
  };
  CHECK(tiles(0) == 0);
  CHECK(tiles(3) == 3);
  CHECK(tiles(20) == 5);
  CHECK(tiles(21) == 6);  // runs of 1, 1, 1, 1 and 17
}

TEST_CASE("FP8 has no kernel before sm_89", "[generator]") {
  const Problem problem{
      std::make_shared<Linear>(patterns::uniform({128, 128}, {64, 64}, 0.5),
                               LinearParameters{WeightFormat{.quantization = Quantization::fp8}}),
      16};
  CHECK(all_candidates(problem, generic_target("sm_86")).empty());
  CHECK(fallback_config(all_candidates(problem, generic_target("sm_89")), Layout::bsr).family ==
        "fma");
}

TEST_CASE("a layer that gemv can run has a fallback for every layout", "[generator]") {
  const Target target = generic_target("sm_90a");
  Random random(0);
  for (int i = 0; i < seeds(30); ++i) {
    const VariantCase each = random_variant("gemv", Variant::fused, target, random);
    CAPTURE(each.description);
    const Candidates candidates = all_candidates(each.problem, target);
    for (const Layout layout : each.problem.operation->layouts()) {
      const Config& config = fallback_config(candidates, layout);
      CHECK(make_plan(each.problem, target, config, Binding::live).requirements.empty());
      CHECK((config.family != "gemv" || each.problem.operation->is_chained()));
    }
  }
}

}  // namespace maskforge::test
