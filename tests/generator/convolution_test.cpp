#include "support/convolution.h"

#include "maskforge/patterns.h"
#include "simulator/device.h"
#include "support/catch.h"

namespace maskforge::test {

TEST_CASE("every family's tables convolve images of any size", "[generator][conv]") {
  const SimulatedDevice device;
  static const auto kKinds = conv_families(device.target());
  const auto [family, pass] = GENERATE(from_range(kKinds));
  const int seed = GENERATE(range(0, seeds(12)));
  Random random(seed);
  const ConvCase own = random_conv_case(family, pass, device.target(), random);
  const Config config = random_config(family, own.problem(), device.target(), random);
  const Program program = compile(device, own.problem(), config, Binding::baked);
  const Shape image = own.random_image(9, random);
  const i64 batch = pick<i64>(random, {1, 2, 5});
  CAPTURE(seed, own.describe(), config.to_json(), to_string(image), batch);
  CHECK(conv_error(device, *own.on(image), program.plan, *device.load(program), batch,
                   {.padding = seed % 2 * i64{8}}) == kNoError);
}

TEST_CASE("Hopper's own families convolve, unless TMA cannot walk the window",
          "[generator][conv]") {
  const Mask mask = patterns::uniform({128, 1152}, {64, 64}, 0.25);
  const auto best = [&](Pass pass, int stride, int dilation) {
    const Convolution window{3, 3, stride, stride, dilation, dilation, dilation, dilation};
    const Problem problem{live_operation(pass, mask, window), 256};
    return all_candidates(problem, generic_target("sm_90a")).front().config.family;
  };
  CHECK(best(Pass::forward, 2, 1) == "panel");
  CHECK(best(Pass::input_gradient, 1, 2) == "panel");
  CHECK(best(Pass::weight_gradient, 2, 1) == "outer");
  CHECK(best(Pass::input_gradient, 2, 1) == "mma");
  CHECK(best(Pass::forward, 1, 128) == "mma");
  CHECK(best(Pass::weight_gradient, 9, 1) == "outer_mma");
}

TEST_CASE("a stored plan keeps its im2col maps", "[generator][conv]") {
  const Target target = generic_target("sm_90a");
  const Problem problem{std::make_shared<Linear>(patterns::uniform({64, 384}, {64, 64}, 0.5),
                                                 Convolution{2, 3, 1, 2, 0, 1}),
                        8};
  const Plan plan = decode_plan(encode_plan(
      make_plan(problem, target, best_config("panel", problem, target), Binding::baked)));
  const Im2col walk =
      std::get<TensorMapArgument>(plan.kernels().at(0)->arguments.at(0)).im2col.value();
  CHECK(walk.lower_corner == std::array{-1, 0});
  CHECK(walk.upper_corner == std::array{-1, -1});
  CHECK(walk.steps == std::array<u32, 2>{2, 1});
}

}  // namespace maskforge::test
