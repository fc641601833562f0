#include "support/convolution.h"

#include "maskforge/patterns.h"
#include "support/catch.h"
#include "tuner/builder.h"

namespace maskforge::test {
namespace {

struct Built {
  ConvCase own;
  std::future<Program> program;
};

// A fault ends the context, so it is reported with the case that caused it.
void check_images(const Device& device, const ConvCase& own, const Program& program, Shape image,
                  i64 batch, const Placement& placement = {}) {
  CAPTURE(own.describe(), program.plan.config.to_json(), to_string(image), batch,
          placement.padding);
  std::string error;
  REQUIRE_NOTHROW(error = conv_error(device, *own.on(image), program.plan, *device.load(program),
                                     batch, placement));
  CHECK(error == kNoError);
}

}  // namespace

// Each step adds one thing to the last, so the first that fails names the fault.
TEST_CASE("the best guesses convolve, from the plainest window on", "[gpu][conv]") {
  const std::shared_ptr<Device> device = open_device("cuda");
  Builder builder(device->target(), device->compiler(), 0);
  std::vector<Built> cases;
  for (const std::optional<Pass> pass : kConvPasses) {
    if (pass == Pass::forward) continue;
    for (Convolution window : {Convolution{1, 1},
                               {1, 3},
                               {3, 3},
                               {3, 3, 1, 1, 1, 1},
                               {2, 3, 1, 1, 0, 2},
                               {3, 3, 1, 2, 1, 1},
                               {3, 3, 2, 1, 1, 1, 2, 3},
                               {3, 3, 1, 1, 1, 1, 1, 1, 72}}) {
      window.image_height = window.image_width = 16;
      const Shape shape{128, i64{window.kernel_height} * window.kernel_width * 128};
      ConvCase own{patterns::uniform(shape, {64, 64}, 0.5), window, pass, {}, 32};
      for (i32 slot = 0; pass && slot < own.mask.blocks(); ++slot) own.slots.push_back(slot);
      const Config config = all_candidates(own.problem(), device->target()).front().config;
      cases.push_back({own, builder.build(own.problem(), config, Binding::baked)});
    }
  }
  for (Built& each : cases) {
    const Program program = each.program.get();
    check_images(*device, each.own, program, {16, 16}, 32);
    check_images(*device, each.own, program, {14, 19}, 9);  // the last tile of tokens is short
    check_images(*device, each.own, program, {7, 7}, 1);    // and the only one
  }
}

TEST_CASE("every family convolves images of any size", "[gpu][conv][sanitize]") {
  const std::shared_ptr<Device> device = open_device("cuda");
  const Target& target = device->target();
  Builder builder(target, device->compiler(), 0);
  std::vector<Built> cases;
  for (const auto& [family, pass] : conv_families(target)) {
    for (int seed = 0; seed < (pass == Pass::forward ? 4 : family == "panel" ? 24 : 10); ++seed) {
      Random random(seed);
      const ConvCase own = random_conv_case(family, pass, target, random);
      const Config config = random_config(family, own.problem(), target, random);
      cases.push_back({own, builder.build(own.problem(), config,
                                          pick(random, {Binding::baked, Binding::live}))});
    }
  }
  Random random(0);
  for (Built& each : cases) {
    const Program program = each.program.get();
    check_images(*device, each.own, program, each.own.random_image(3, random), 1);
    check_images(*device, each.own, program, each.own.random_image(12, random), 3, {.padding = 8});
    check_images(*device, each.own, program, each.own.random_image(30, random), 19);
  }
}

}  // namespace maskforge::test
