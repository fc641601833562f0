#include "support/convolution.h"

#include "cpu/programs.h"
#include "maskforge/maskforge.h"
#include "support/catch.h"
#include "support/scratch.h"

namespace maskforge::test {

TEST_CASE("the CPU's families convolve images of any size", "[cpu][conv]") {
  const std::optional<Pass> pass = GENERATE(from_range(kConvPasses));
  const int seed = GENERATE_COPY(range(0, pass == Pass::forward ? 4 : 16));
  Random random(seed);
  const Target target = random_target(random);
  const std::string family = pass == Pass::weight_gradient ? "planes" : "tile";
  const ConvCase own = random_conv_case(family, pass, target, random);
  const Config config = random_config(family, own.problem(), target, random);
  const Program program = program_for(own.problem(), target, config, Binding::baked);
  const auto executable = open_device("cpu")->load(program);
  for (const i64 batch : {1, 3}) {
    const Shape image = own.random_image(4 * batch, random);
    CAPTURE(seed, target.arch, own.describe(), config.to_json(), to_string(image), batch);
    CHECK(fenced_error(*executable, program.plan, own.on(image)->test_case(batch), batch == 1) ==
          kNoError);
  }
}

TEST_CASE("a convolution's layer gives what is worked out by hand", "[cpu][conv]") {
  const Scratch scratch;
  const Library library({.database = scratch / "kernels.db", .device = "cpu"});
  // One channel, whose middle tap is not stored.
  const Mask mask({1, 3}, {1, 1}, {0, 2}, {0, 2});
  const std::vector<float> values{10, 1};
  const std::vector<float> x{1, 2, 3, 4, 5};
  ConvOptions options{.dtype = DType::f32, .kernel_width = 3, .stride_width = 2};
  options.padding_width = 1;
  options.batches = {1};
  const ImageBatch images{.batch = 1, .width = 5};

  const ConvLayer packed = library.conv(mask, options);
  const Weights weights = packed.pack({values.data(), DType::f32, {2, 1, 1}});
  const Workspace scratch_memory = packed.make_workspace();
  std::vector<float> y(packed.output(images).width);
  packed.run({.images = images, .x = x.data(), .weights = &weights, .y = y.data()}, scratch_memory);
  CHECK(y == std::vector<float>{2, 24, 40});

  options.live = true;
  const ConvLayer live = library.conv(mask, options);
  const Workspace workspace = live.make_workspace();
  const std::vector<float> dy{1, 2, 3};
  std::vector<float> dx(5);
  std::vector<float> dw{100, 200};
  live.input_gradient({images, dy.data(), values.data(), dx.data()}, workspace);
  live.weight_gradient({images, x.data(), dy.data(), dw.data(), {}, {}, true}, workspace);
  CHECK(dx == std::vector<float>{0, 21, 0, 32, 0});
  CHECK(dw == std::vector<float>{116, 210});

  const auto run = [&](ImageBatch given) {
    packed.run({.images = given, .x = x.data(), .weights = &weights, .y = y.data()},
               scratch_memory);
  };
  CHECK_REFUSED(run({.batch = 1}), "sides must be from 1");
  CHECK_REFUSED(run({1 << 20, 1 << 10, 1 << 10}), "pixels");
  run({.batch = 0, .width = 5});
  options.padding_width = 0;
  options.image_width = 2;
  CHECK_REFUSED(library.conv(mask, options), "smaller than the kernel, which spans 1x3");
  options.kernel_height = 2;
  CHECK_REFUSED(library.conv(mask, options),
                "1x3 in blocks of 1x1, which does not fit a kernel of 2x3");
  options.kernel_width = 0;
  CHECK_REFUSED(library.conv(mask, options), "needs its kernel_width");
}

}  // namespace maskforge::test
