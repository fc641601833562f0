#include "support/convolution.h"

#include "base/dtype.h"
#include "problem/ops/weight_gradient.h"
#include "support/training.h"

namespace maskforge::test {
namespace {

Convolution random_window(Random& random) {
  const auto taps = [&] { return pick(random, {1, 2, 3, 3, 3, 4}); };
  const auto step = [&] { return pick(random, {1, 1, 1, 1, 2, 2, 3}); };
  const auto padding = [&] { return pick(random, {0, 1, 1, 2, 4}); };
  if (random.below(5) == 0) {
    return {.kernel_width = pick(random, {1, 3, 7}),
            .stride_width = pick(random, {1, 1, 2, 9}),
            .padding_width = pick(random, {0, 3, 3, 140}),
            .dilation_width = pick(random, {1, 1, 4, 20})};
  }
  return {taps(), taps(), step(), step(), padding(), padding(), step(), step()};
}

ConvCase draw_conv_case(std::optional<Pass> pass, Random& random) {
  const bool irregular = random.below(2) == 0;
  const Shape block =
      irregular
          ? pick<Shape>(random, {{1, 1}, {3, 5}, {4, 8}, {8, 4}, {10, 10}, {16, 16}, {7, 48}})
          : pick<Shape>(
                random,
                {{16, 16}, {32, 32}, {32, 32}, {64, 64}, {64, 64}, {16, 64}, {64, 32}, {128, 128}});
  const i64 unit = pick<i64>(random, {1, 2, 8, 8, 8, 32});
  const auto side = [&] { return round_up(1 + random.below(irregular ? 50 : 140), unit); };
  LinearParameters options{
      random_window(random),
      Arithmetic{.dtype = irregular
                              ? pick(random, {DType::f16, DType::bf16, DType::f32, DType::f64})
                              : pick(random, {DType::f16, DType::bf16})},
      Epilogue{.bias = random.below(2) == 0}, Resources{.sm_limit = pick(random, {0, 0, 2, 7})}};
  if (!irregular && random.below(6) == 0) static_cast<Arithmetic&>(options) = {DType::f32, true};
  if (!pass) {
    options.activation = pick(random, {Activation::none, Activation::relu, Activation::silu});
    options.residual = random.below(2) == 0;
  }
  options.channels = static_cast<int>(side());
  const i64 taps = i64{options.kernel_height} * options.kernel_width;
  const Shape shape{side(), taps * round_up(options.channels, block.cols)};
  ConvCase made{random_mask(shape, block, random), options, pass};
  if (pass) made.slots = random_slots(made.mask.blocks(), made.mask.blocks(), random);
  const Shape image = made.random_image(24, random);
  made.options.image_height = static_cast<int>(image.rows);
  made.options.image_width = static_cast<int>(image.cols);
  made.batch = pick<i64>(random, {1, 4, 16, 64});
  return made;
}

// As rows of so many elements.
PlacedMatrix placed(const Device& device, const TestInput& input, i64 cols, i64 size,
                    const Placement& placement) {
  return {device, input.pattern, {input.bytes / size / cols, cols}, size, placement, kNan};
}

// The strides of X, of the residual or dY, and of Y lie side by side in both products.
std::string test_error(const Device& device, const TestCase& test, const ConvWindow& window,
                       const std::map<int, i64>& row_lengths, i64 size, const Placement& placement,
                       const std::function<void(Call&)>& launch) {
  Call call = test.call;
  std::vector<PlacedMatrix> inputs;
  for (const TestInput& input : test.inputs) {
    const auto length = row_lengths.find(input.buffer);
    inputs.push_back(placed(device, input, length->second, size, placement));
    call.buffers.at(input.buffer) = inputs.back().data();
  }
  const TestOutput& expected = test.outputs.front();
  const bool has_rows = expected.rows.has_value();
  const i64 bytes = size_of(expected.dtype);
  const i64 cols = has_rows ? expected.rows->length : std::max<i64>(1, expected.elements);
  const PlacedMatrix output(device, Bytes(cols * bytes, kNan), {expected.elements / cols, cols},
                            bytes, has_rows ? placement : Placement{}, kGuard);
  call.buffers.at(expected.buffer) = output.data();
  for (int slot = Linear::kXStride; slot <= (has_rows ? 3 : 2); ++slot)
    call.scalars.at(slot) += placement.padding;
  const auto& scalars = call.scalars;
  window.set_scalars(window.images(scalars[ConvWindow::kImages],
                                   {scalars[ConvWindow::kHeight], scalars[ConvWindow::kWidth]}),
                     call);
  launch(call);
  const std::string error = output.error(device, expected);
  return error.empty() || !has_rows
             ? error
             : fmt::format("{}, in images of {}x{}x{}", error, scalars[ConvWindow::kTokenHeight],
                           scalars[ConvWindow::kTokenWidth], cols);
}

}  // namespace

Problem ConvCase::problem() const {
  return {on({options.image_height, options.image_width}), batch};
}

std::shared_ptr<const Operation> ConvCase::on(Shape image) const {
  LinearParameters own = options;
  own.image_height = static_cast<int>(image.rows);
  own.image_width = static_cast<int>(image.cols);
  if (!pass) return std::make_shared<Linear>(mask, own);
  return live_operation(*pass, mask, own, mask.blocks(), slots);
}

Shape ConvCase::random_image(i64 side, Random& random) const {
  const auto length = [&](int taps, int dilation, int padding) {
    return std::max(1, (taps - 1) * dilation + 1 - 2 * padding) + random.below(side);
  };
  const i64 height = length(options.kernel_height, options.dilation_height, options.padding_height);
  const i64 width = length(options.kernel_width, options.dilation_width, options.padding_width);
  return {options.padding_width > 100 ? 1 : height, width};
}

std::string ConvCase::describe() const {
  const Problem own = problem();
  return fmt::format("{} of {} in {} blocks of {}, planned for {} images, {}",
                     own.operation->name(), to_string(mask.shape()), mask.blocks(),
                     to_string(mask.block()), batch, own.operation->parameters());
}

std::vector<std::pair<std::string, std::optional<Pass>>> conv_families(const Target& target) {
  std::vector<std::pair<std::string, std::optional<Pass>>> found;
  for (const std::optional<Pass> pass : kConvPasses) {
    const Draw draw = [&](Random& random) { return draw_conv_case(pass, random).problem(); };
    for (const std::string& family : families_taking(draw, target))
      found.emplace_back(family, pass);
  }
  return found;
}

ConvCase random_conv_case(const std::string& family, std::optional<Pass> pass, const Target& target,
                          Random& random) {
  std::optional<ConvCase> last;
  draw_for(
      family, [&](Random& own) { return last.emplace(draw_conv_case(pass, own)).problem(); },
      target, random);
  return last.value();
}

std::string conv_error(const Device& device, const Operation& operation, const Plan& plan,
                       const Executable& executable, i64 batch, const Placement& placement) {
  const TestCase test = operation.test_case(batch);
  const Memory workspace = device.allocate(std::max<i64>(1, plan.workspace_bytes));
  const Bytes values = test.weights ? test.weights(Layout::bsr).pattern : Bytes();
  const Memory weights = device.allocate(std::max<i64>(256, std::ssize(values)));
  device.copy(weights.get(), values.data(), std::ssize(values));
  const auto launch = [&](Call& call) {
    if (test.weights) call.buffers[Linear::kW] = weights.get();
    call.workspace = workspace.get();
    if (!plan.accepts(call)) fail("the plan does not accept the call");
    executable.launch(call, nullptr);
  };
  if (const auto* const gradient = dynamic_cast<const WeightGradient*>(&operation)) {
    return test_error(
        device, test, gradient->window().value(),
        {{WeightGradient::kX, gradient->x_cols()}, {WeightGradient::kDy, gradient->shape().rows}},
        size_of(gradient->options().dtype), placement, launch);
  }
  const auto& linear = dynamic_cast<const Linear&>(operation);
  const i64 rows = linear.shape().rows;
  return test_error(
      device, test, linear.window().value(),
      {{Linear::kX, linear.x_cols()}, {Linear::kBias, rows}, {Linear::kResidual, rows}},
      size_of(linear.options().dtype), placement, launch);
}

}  // namespace maskforge::test
