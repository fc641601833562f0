#include "generator/cuda/wgrad/gradient_family.h"

#include <numeric>

#include "base/dtype.h"
#include "generator/cuda/rates.h"
#include "generator/cuda/window.h"

namespace maskforge {
namespace {

int accumulator_bytes(const GradientProblem& problem) {
  return std::max(4, size_of(problem.options().dtype));
}

i64 shares_bytes(const GradientProblem& problem, int splits) {
  return splits * problem.values() * accumulator_bytes(problem);
}

std::vector<int> split_counts(const GradientProblem& problem) {
  constexpr i64 kMinTokens = 128;
  constexpr i64 kMaxBytes = i64{64} << 20;
  std::vector<int> counts{1};
  for (const int count : {2, 3, 4, 6, 8, 16, 32, 64, 128}) {
    // Only a convolution has so many tokens for so few weights.
    if (count > 32 && !problem.operation.window()) break;
    if (problem.run_tokens() >= count * kMinTokens && shares_bytes(problem, count) <= kMaxBytes)
      counts.push_back(count);
  }
  return counts;
}

Plan with_sum(Plan plan, const GradientProblem& problem, const kernels::GradientShape& shape) {
  constexpr int kThreads = kernels::OuterSumConfig::kThreads;
  const i64 vector = std::gcd(shape.block_values(), 16 / accumulator_bytes(problem));
  KernelBuilder kernel(std::move(plan), "outer_sum", Binding::live);
  start_gradient(kernel, "OuterSumConfig", problem, shape);
  kernel.field("vector", static_cast<int>(vector));
  const i64 ctas = std::max<i64>(1, ceil_div(problem.values(), vector * kThreads));
  return std::move(kernel).finish({.grid = {Quantity::constant(ctas)}, .threads = kThreads});
}

}  // namespace

GradientProblem gradient_problem(const Problem& problem, const Target& target) {
  const auto& operation = dynamic_cast<const WeightGradient&>(*problem.operation);
  return {operation, operation.mask(), operation.tokens(problem.batch), target,
          operation.bytes(problem.batch)};
}

i64 GradientProblem::values() const {
  return operation.capacity() * mask.block().rows * mask.block().cols;
}

bool GradientProblem::has_tiles_of(int side) const {
  return size_of(options().dtype) == 2 && mask.block().rows % side == 0 &&
         mask.block().cols % side == 0;
}

int GradientProblem::vector_size() const {
  const i64 common = std::gcd(operation.shape().rows, operation.x_cols());
  return static_cast<int>(std::gcd(common, 16 / size_of(options().dtype)));
}

kernels::GradientShape GradientProblem::shape(const Config& config) const {
  return {operation.gradient_dtype(),
          static_cast<int>(mask.block().rows),
          static_cast<int>(mask.block().cols),
          config.number("splits"),
          experts(),
          kernel_window(operation.window())};
}

Candidates GradientFamily::candidates(const Problem& problem, const Target& target) const {
  const auto* const operation = dynamic_cast<const WeightGradient*>(problem.operation.get());
  if (operation == nullptr || (operation->options().experts > 0 && !takes_experts())) return {};
  const GradientProblem own = gradient_problem(problem, target);
  SearchSpace space({name(), Layout::bsr, {}});
  space.vary("splits", split_counts(own));
  Candidates found;
  offer(own, std::move(space), found);
  return found;
}

Plan GradientFamily::plan(const Problem& problem, const Target& target, const Config& config,
                          Binding /*binding*/) const {
  const GradientProblem own = gradient_problem(problem, target);
  const kernels::GradientShape shape = own.shape(config);
  return shape.splits == 1 ? build(own, config) : with_sum(build(own, config), own, shape);
}

double sum_us(const GradientProblem& problem, int splits) {
  if (splits == 1) return 0;
  return 1.8 + 2.3 * static_cast<double>(shares_bytes(problem, splits)) / rates::kMemoryBytesPerUs;
}

void start_gradient(KernelBuilder& kernel, std::string type, const GradientProblem& problem,
                    const kernels::GradientShape& shape, i64 jobs) {
  kernel.set_config(std::move(type));
  kernel.field("element", problem.options().dtype);
  kernel.field("gradient.result", shape.result);
  kernel.field("gradient.block_rows", shape.block_rows);
  kernel.field("gradient.block_cols", shape.block_cols);
  kernel.field("gradient.splits", shape.splits);
  kernel.field("gradient.experts", shape.experts);
  add_window(kernel, "gradient.window", shape.window);
  kernel.input("x", WeightGradient::kX);
  kernel.scalar("x_stride", WeightGradient::kXStride);
  kernel.input("dy", WeightGradient::kDy);
  kernel.scalar("dy_stride", WeightGradient::kDyStride);
  kernel.output("dw", WeightGradient::kDw);
  if (shape.splits > 1) kernel.workspace("shares", shares_bytes(problem, shape.splits));
  kernel.scalar("batch", WeightGradient::kBatch);
  kernel.scalar("accumulate", WeightGradient::kAccumulate);
  kernel.constant("rows", problem.operation.shape().rows);
  kernel.constant("cols", problem.mask.shape().cols);
  kernel.constant("values", problem.values());
  kernel.table("counts", {static_cast<u32>(problem.mask.blocks()), static_cast<u32>(jobs)});
  const std::span<const i32> slots = problem.operation.slots().all();
  kernel.table("slots", {slots.begin(), slots.end()});
  if (shape.experts > 0) kernel.input("ends", WeightGradient::kEnds);
  add_images(kernel, shape.window);
  kernel.next_struct();
}

void add_blocks(KernelBuilder& kernel, const GradientProblem& problem) {
  const auto part_rows = static_cast<u32>(problem.mask.grid().rows / problem.options().parts());
  std::vector<u32> blocks;
  std::vector<u32> experts;
  for (u32 row = 0; row < problem.mask.grid().rows; ++row) {
    for (const u32 col : problem.mask.columns(row)) {
      blocks.insert(blocks.end(), {row % part_rows, col});
      experts.push_back(row / part_rows);
    }
  }
  kernel.table("blocks", padded(std::move(blocks), 2 * problem.operation.capacity()));
  if (problem.experts() > 0) kernel.table("block_experts", std::move(experts));
}

}  // namespace maskforge
