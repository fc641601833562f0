#include "support/problems.h"

#include <cstring>
#include <numeric>

#include "base/dtype.h"
#include "maskforge/patterns.h"
#include "problem/ops/experts.h"

namespace maskforge::test {
namespace {

constexpr i64 kMargin = 512;

// Low blocks, whose rows come in a few kinds, shuffled. Grouping them pays.
Mask shuffled_mask(Shape shape, Random& random) {
  const Shape block{pick<i64>(random, {1, 2, 4}), pick<i64>(random, {4, 16})};
  const Mask kinds = patterns::uniform({5, shape.cols}, {1, block.cols},
                                       block.cols == 4 ? 0.15 : 0.4, random.next());
  std::vector<i64> row_start{0};
  std::vector<i32> columns;
  for (i64 row = 0; row < ceil_div(shape.rows, block.rows); ++row) {
    std::ranges::copy(kinds.columns(random.below(5)), std::back_inserter(columns));
    row_start.push_back(std::ssize(columns));
  }
  return {shape, block, row_start, columns};
}

}  // namespace

Mask random_mask(Shape shape, Shape block, Random& random) {
  const bool skewed = random.below(3) == 0;
  const i64 percent = pick<i64>(random, {0, 5, 20, 20, 50, 50, 100});
  std::vector<i64> row_start{0};
  std::vector<i32> columns;
  for (i64 row = 0; row < ceil_div(shape.rows, block.rows); ++row) {
    const i64 row_percent = skewed ? pick<i64>(random, {0, 0, 10, 40, 100}) : percent;
    for (i32 col = 0; col < ceil_div(shape.cols, block.cols); ++col) {
      if (random.below(100) < row_percent) columns.push_back(col);
    }
    row_start.push_back(std::ssize(columns));
  }
  return {shape, block, row_start, columns};
}

std::shared_ptr<const Linear> random_linear(bool irregular, Random& random) {
  const Shape block =
      irregular || random.below(10) == 0
          ? pick<Shape>(
                random,
                {{1, 1}, {3, 3}, {10, 10}, {4, 8}, {8, 8}, {7, 1}, {1, 32}, {32, 32}, {512, 512}})
          : pick<Shape>(random, {{8, 16},
                                 {32, 8},
                                 {16, 32},
                                 {16, 16},
                                 {32, 32},
                                 {32, 32},
                                 {64, 64},
                                 {64, 64},
                                 {128, 128},
                                 {16, 64},
                                 {64, 16},
                                 {48, 96},
                                 {128, 32},
                                 {512, 512}});
  const i64 unit = pick<i64>(random, {1, 2, 4, 8, 8});
  const auto side = [&](i64 block_side) {
    const i64 length = round_up(1 + random.below(irregular ? 150 : 700), unit);
    return random.below(2) == 0 ? length
                                : round_up(length, block_side * unit / std::gcd(block_side, unit));
  };
  const Shape shape{side(block.rows), side(block.cols)};
  LinearParameters options{
      Arithmetic{.dtype = irregular
                              ? pick(random, {DType::f16, DType::bf16, DType::f32, DType::f64})
                              : pick(random, {DType::f16, DType::bf16})},
      Epilogue{
          .bias = random.below(2) == 0,
          .activation = static_cast<Activation>(random.below(Names<Activation>::kNames.size())),
          .residual = random.below(2) == 0},
      Resources{.sm_limit = pick(random, {0, 0, 1, 2, 7})}};
  if (!irregular && random.below(4) == 0) {
    options.dtype = DType::f32;
    options.tf32 = true;
  }
  return std::make_shared<Linear>(
      random.below(4) == 0 ? shuffled_mask(shape, random) : random_mask(shape, block, random),
      options);
}

Problem draw_linear(Random& random) {
  return {random_linear(random.below(2) == 0, random),
          pick<i64>(random, {16, 64, 128, 256, 256, 512, 4096})};
}

const Linear& linear_of(const Problem& problem) {
  return dynamic_cast<const Linear&>(*problem.operation);
}

std::string describe(const Linear& operation) {
  const Mask& mask = operation.mask();
  return fmt::format("{} in {} blocks of {}, {}", to_string(mask.shape()), mask.blocks(),
                     to_string(mask.block()), operation.parameters());
}

PlacedMatrix::PlacedMatrix(const Device& device, const Bytes& pattern, Shape shape,
                           i64 element_bytes, const Placement& placement, std::uint8_t filler)
    : rows_(shape.rows),
      row_bytes_(shape.cols * element_bytes),
      stride_bytes_((shape.cols + placement.padding) * element_bytes),
      start_(kMargin + placement.offset * element_bytes),
      size_(start_ + rows_ * stride_bytes_ + kMargin),
      memory_(device.allocate(size_)) {
  Bytes image(size_, filler);
  for (i64 row = 0; row < rows_; ++row) {
    std::memcpy(&image[start_ + row * stride_bytes_],
                &pattern[row * row_bytes_ % std::ssize(pattern)], row_bytes_);
  }
  device.copy(memory_.get(), image.data(), size_);
}

Bytes PlacedMatrix::image(const Device& device) const {
  Bytes all(size_);
  device.synchronize();
  device.copy(all.data(), memory_.get(), size_);
  return all;
}

std::string PlacedMatrix::error(const Device& device, const TestOutput& expected) const {
  Bytes all = image(device);
  Bytes packed(rows_ * row_bytes_);
  for (i64 row = 0; row < rows_; ++row) {
    std::memcpy(&packed[row * row_bytes_], &all[start_ + row * stride_bytes_], row_bytes_);
    std::memset(&all[start_ + row * stride_bytes_], kGuard, row_bytes_);
  }
  if (std::ranges::count(all, kGuard) != size_) return "wrote outside the output";
  return expected.first_error(packed).value_or("");
}

PlacedProduct::PlacedProduct(const Device& device, const Linear& operation, i64 batch,
                             const Placement& placement)
    : device_(device),
      operation_(operation),
      test_(placement.ends.empty() ? operation.test_case(batch)
                                   : experts_test_case(operation, batch, placement.ends)) {
  const LinearParameters& options = operation.options();
  const Shape shape = operation.shape();
  const i64 scales_padding = round_up(batch, 4) - batch;  // as TMA wants them
  const auto place = [&](int buffer, const Bytes& pattern, i64 bytes, std::uint8_t filler) {
    const bool is_scales = buffer == Linear::kXScales || buffer == Linear::kYScales;
    const bool is_fp8 = buffer == Linear::kX ? options.quantization == Quantization::fp8
                                             : buffer == Linear::kY && options.fp8_output;
    const bool is_statistics = buffer == Linear::kXStatistics || buffer == Linear::kYStatistics;
    const bool has_no_stride = is_statistics || buffer == Linear::kWeighted;
    const bool is_word =
        is_scales || is_statistics || buffer == Linear::kEnds || buffer == Linear::kSlots;
    const i64 size = is_word ? 4 : is_fp8 ? 1 : size_of(options.dtype);
    const i64 cols = has_no_stride ? bytes / size / std::max<i64>(1, batch)
                     : is_scales   ? batch
                     : buffer == Linear::kX || buffer == Linear::kUnnormed ? shape.cols
                     : buffer == Linear::kY || buffer == Linear::kResidual ? shape.rows
                     : buffer == Linear::kCos || buffer == Linear::kSin    ? operation.head_size()
                                                                           : bytes / size;
    Placement own = placement;
    if (is_scales) own.padding += scales_padding;
    if (has_no_stride) own.padding = 0;
    matrices_.try_emplace(buffer, device, pattern.empty() ? Bytes(cols * size, kNan) : pattern,
                          Shape{bytes / std::max<i64>(1, cols * size), cols}, size, own, filler);
  };
  for (const TestInput& input : test_.inputs) {
    const bool in_y = input.buffer == Linear::kResidual && placement.residual_in_y;
    place(input.buffer, input.pattern, input.bytes, in_y ? kGuard : kNan);
    if (in_y) matrices_.emplace(Linear::kY, matrices_.at(input.buffer));
  }
  // Where NaN is the right result, Y must start as something else.
  const bool gives_nan = !placement.ends.empty() && !are_valid_ends(placement.ends, batch);
  for (const TestOutput& output : test_.outputs)
    place(output.buffer, Bytes(gives_nan ? output.bytes() : 0), output.bytes(), kGuard);
  for (const auto& [buffer, matrix] : matrices_) test_.call.buffers.at(buffer) = matrix.data();
  for (const int stride :
       {Linear::kXStride, Linear::kResidualStride, Linear::kYStride, Linear::kXScalesStride,
        Linear::kYScalesStride, Linear::kUnnormedStride, Linear::kRopeStride}) {
    test_.call.scalars.at(stride) += placement.padding;
  }
  for (const int stride : {Linear::kXScalesStride, Linear::kYScalesStride})
    test_.call.scalars.at(stride) += scales_padding;
}

Call PlacedProduct::call(Layout layout) {
  const Bytes packed = test_.weights(layout).pattern;
  weights_ = device_.allocate(std::max<i64>(256, std::ssize(packed)));
  device_.copy(weights_.get(), packed.data(), std::ssize(packed));
  test_.call.buffers[Linear::kW] = weights_.get();
  return test_.call;
}

Weights PlacedProduct::pack(const LinearLayer& layer) const {
  const Mask& mask = operation_.mask();
  return layer.pack({test_.weights(Layout::bsr).pattern.data(),
                     operation_.options().dtype,
                     {mask.blocks(), mask.block().rows, mask.block().cols}});
}

LinearOperands PlacedProduct::operands(const Weights& weights) const {
  const auto& buffers = test_.call.buffers;
  const auto& scalars = test_.call.scalars;
  return {.x = buffers[Linear::kX],
          .weights = weights,
          .bias = buffers[Linear::kBias],
          .residual = buffers[Linear::kResidual],
          .y = const_cast<void*>(buffers[Linear::kY]),
          .batch = scalars[Linear::kBatch],
          .x_stride = scalars[Linear::kXStride],
          .residual_stride = scalars[Linear::kResidualStride],
          .y_stride = scalars[Linear::kYStride]};
}

Bytes PlacedProduct::output() const { return matrices_.at(Linear::kY).image(device_); }

std::string PlacedProduct::error() const {
  for (const TestOutput& output : test_.outputs) {
    if (std::string error = matrices_.at(output.buffer).error(device_, output); !error.empty())
      return error;
  }
  return kNoError;
}

std::string product_error(const Device& device, const Linear& operation, const Program& program,
                          i64 batch, const Placement& placement) {
  PlacedProduct product(device, operation, batch, placement);
  Call call = product.call(program.plan.config.layout);
  if (!program.plan.accepts(call)) return "the plan does not accept the call";
  const Memory workspace = device.allocate(program.plan.workspace_for(call));
  call.workspace = workspace.get();
  const auto executable = device.load(program);
  executable->launch(call, nullptr);
  return product.error();
}

std::string product_error(const Device& device, const Linear& operation, const LinearLayer& layer,
                          i64 batch, const Placement& placement) {
  const PlacedProduct product(device, operation, batch, placement);
  const Weights weights = product.pack(layer);
  const Workspace workspace = layer.make_workspace();
  layer.run(product.operands(weights), workspace);
  return product.error();
}

std::string placed_error(const Device& device, TestCase test, const Program& program) {
  std::map<int, PlacedMatrix> placed;
  const auto place = [&](int key, const Bytes& pattern, i64 bytes, std::uint8_t filler) {
    Bytes all(bytes + 1);  // a pattern is never empty
    for (std::size_t i = 0; i < all.size(); i += pattern.size())
      std::memcpy(&all[i], pattern.data(), std::min(pattern.size(), all.size() - i));
    const Shape shape{bytes > 0 ? 1 : 0, bytes};
    return placed.try_emplace(key, device, all, shape, 1, Placement{}, filler).first->second.data();
  };
  for (const TestInput& input : test.inputs)
    test.call.buffers.at(input.buffer) = place(input.buffer, input.pattern, input.bytes, kNan);
  for (const TestOutput& output : test.outputs)
    test.call.buffers.at(output.buffer) =
        place(output.buffer, {kNan, kNan}, output.bytes(), kGuard);
  const i64 scratch = program.plan.workspace_for(test.call);
  test.call.workspace = place(-1, {kNan, kNan}, scratch, kGuard);
  const auto executable = device.load(program);
  executable->launch(test.call, nullptr);
  for (const TestOutput& output : test.outputs) {
    if (const std::string error = placed.at(output.buffer).error(device, output); !error.empty())
      return fmt::format("buffer {}: {}", output.buffer, error);
  }
  return placed.at(-1).error(
      device, {.dtype = DType::f16, .expected = {0}, .tolerance = {-1}, .elements = scratch / 2});
}

Program compile(const Device& device, const Problem& problem, const Config& config,
                Binding binding) {
  Program program{make_plan(problem, device.target(), config, binding)};
  for (const KernelLaunch* kernel : program.plan.kernels()) {
    const std::string& arch = device.target().arch;
    program.binaries.push_back({device.compiler().binary_key(kernel->source, arch),
                                device.compiler().compile(*kernel, arch).code});
  }
  return program;
}

LinearOptions options_of(const Linear& operation, std::vector<i64> batches) {
  const LinearParameters& given = operation.options();
  return {.dtype = given.dtype,
          .batches = std::move(batches),
          .bias = given.bias,
          .activation = given.activation,
          .residual = given.residual,
          .sm_limit = given.sm_limit,
          .threads = given.threads,
          .tf32 = given.tf32};
}

}  // namespace maskforge::test
