#include "generator/cuda/linear/fused.h"

#include <bit>

#include "generator/cuda/rates.h"

namespace maskforge {
namespace {

using kernels::kWarpSize;

// Their sources hold no table, so all masks share their binaries.
KernelBuilder start_companion(Plan plan, const char* name) {
  return {std::move(plan), name, Binding::live};
}

// Has the plan's last launch come first.
Plan moved_ahead(Plan plan, const LinearProblem& problem) {
  if (auto* const product = std::get_if<KernelLaunch>(&plan.launches.front()))
    product->chained = problem.target.has(Feature::dependent_launch) && plan.config.chains();
  std::ranges::rotate(plan.launches, plan.launches.end() - 1);
  return plan;
}

Quantity scales_bytes(i64 lines) {
  return {.scalar = Linear::kBatch, .factor = 16 * lines, .divisor = 4};
}

Plan with_scales(Plan plan, const LinearProblem& problem) {
  constexpr int kTokens = 8;
  KernelBuilder kernel = start_companion(std::move(plan), "norm_scales");
  start_config(kernel, "LinearConfig", {.epilogue = {.norm = problem.options().norm}});
  kernel.scalar("batch", Linear::kBatch);
  add_deferred_operands(kernel, problem);
  return moved_ahead(
      std::move(kernel).finish({.grid = token_grid(1, kTokens), .threads = kTokens * kWarpSize}),
      problem);
}

Plan with_next_norm(Plan plan, const LinearProblem& problem) {
  constexpr int kThreads = 128;
  KernelBuilder kernel = start_companion(std::move(plan), "next_norm");
  start_config(kernel, "LinearConfig",
               {.element = problem.options().dtype, .next_norm = problem.options().next_norm});
  kernel.output("y", Linear::kY);
  kernel.scalar("y_stride", Linear::kYStride);
  kernel.scalar("batch", Linear::kBatch);
  add_next_norm_operands(kernel, problem);
  return std::move(kernel).finish(
      {.grid = token_grid(ceil_div(problem.shape().rows, kThreads * kernels::kRun), 1),
       .threads = kThreads,
       .chained = problem.target.has(Feature::dependent_launch)});
}

Plan with_norm(Plan plan, const LinearProblem& problem) {
  constexpr i64 kRunsOfThread = 4;
  const auto team =
      std::bit_ceil<u64>(ceil_div(problem.operation.norm_length(), kRunsOfThread * kernels::kRun));
  const kernels::NormConfig c = norm_config(problem, std::max(kWarpSize, static_cast<int>(team)));
  const bool can_chain = problem.target.has(Feature::dependent_launch);
  const bool is_after = problem.options().norm_after;
  KernelBuilder kernel = start_companion(std::move(plan), "norm");
  kernel.set_config("NormConfig");
  MASKFORGE_FIELDS(kernel, c.element, c.kind, c.length, c.team);
  kernel.scalar("batch", Linear::kBatch);
  kernel.next_struct();
  add_norm_operands(kernel, problem);
  plan = std::move(kernel).finish({.grid = token_grid(1, c.tokens()),
                                   .threads = c.tokens() * c.team,
                                   .shared_bytes = c.sums_bytes(),
                                   .chained = can_chain && is_after});
  return is_after ? std::move(plan) : moved_ahead(std::move(plan), problem);
}

Plan with_rope(Plan plan, const LinearProblem& problem) {
  constexpr int kThreads = 128;
  const kernels::RopeConfig c = rope_config(problem);
  KernelBuilder kernel = start_companion(std::move(plan), "rope");
  start_config(kernel, "LinearConfig", {.element = problem.options().dtype, .rope = c});
  kernel.output("y", Linear::kY);
  kernel.scalar("y_stride", Linear::kYStride);
  kernel.scalar("batch", Linear::kBatch);
  add_rope_operands(kernel, problem);
  return std::move(kernel).finish(
      {.grid = token_grid(ceil_div(i64{c.all_heads()} * c.team(), kThreads), 1),
       .threads = kThreads,
       .chained = problem.target.has(Feature::dependent_launch)});
}

}  // namespace

kernels::NormConfig norm_config(const LinearProblem& problem, int team) {
  return {problem.options().dtype, problem.options().norm,
          static_cast<int>(problem.operation.norm_length()), team};
}

kernels::RopeConfig rope_config(const LinearProblem& problem) {
  const LinearParameters& options = problem.options();
  return {options.rope_heads, options.rope_key_heads,
          static_cast<int>(problem.operation.head_size()), options.qk_norm};
}

void add_norm_operands(KernelBuilder& kernel, const LinearProblem& problem) {
  const bool is_after = problem.options().norm_after;
  kernel.input("from", is_after ? Linear::kY : Linear::kUnnormed);
  kernel.scalar("from_stride", is_after ? Linear::kYStride : Linear::kUnnormedStride);
  kernel.output("to", is_after ? Linear::kY : Linear::kX);
  kernel.scalar("to_stride", is_after ? Linear::kYStride : Linear::kXStride);
  kernel.input("weight", Linear::kNormWeight);
  if (problem.options().norm == Norm::layer) kernel.input("shift", Linear::kNormBias);
  kernel.scalar("epsilon_bits", Linear::kEpsilon);
}

void add_rope_operands(KernelBuilder& kernel, const LinearProblem& problem) {
  kernel.begin_member("rope");
  kernel.input("cos", Linear::kCos);
  kernel.input("sin", Linear::kSin);
  kernel.scalar("stride", Linear::kRopeStride);
  if (problem.options().qk_norm) {
    kernel.input("q_weight", Linear::kQWeight);
    kernel.input("k_weight", Linear::kKWeight);
    kernel.scalar("epsilon_bits", Linear::kEpsilon);
  }
  kernel.input("slots", Linear::kSlots);
  kernel.output("key_cache", Linear::kKeyCache);
  kernel.output("value_cache", Linear::kValueCache);
  kernel.scalar("cache_slots", Linear::kCacheSlots);
  kernel.end_member();
}

void add_deferred_operands(KernelBuilder& kernel, const LinearProblem& problem) {
  static_assert(kernels::kStatisticsGroup == Linear::kStatisticsGroup);
  kernel.begin_member("deferred");
  kernel.input("statistics", Linear::kXStatistics);
  kernel.constant("length", problem.shape().cols);
  kernel.scalar("epsilon_bits", Linear::kEpsilon);
  if (!problem.kernel.sums_statistics) kernel.workspace("scales", 0, scales_bytes(2));
  kernel.end_member();
}

void add_next_norm_operands(KernelBuilder& kernel, const LinearProblem& problem) {
  kernel.begin_member("next_norm");
  kernel.input("weight", Linear::kNextWeight);
  kernel.output("weighted", Linear::kWeighted);
  kernel.output("statistics", Linear::kYStatistics);
  kernel.constant("length", problem.shape().rows);
  kernel.end_member();
}

TensorMapArgument scales_map(const LinearProblem& problem, int tokens) {
  return {.buffer = TensorMapArgument::kWorkspace,
          .element_bytes = 4,
          .sizes = {{.scalar = Linear::kBatch}, Quantity::constant(2)},
          .stride_bytes = {scales_bytes(1)},
          .box = {static_cast<u32>(tokens),
                  static_cast<u32>(kernels::statistics_lines(problem.options().norm))}};
}

double companions_us(const LinearProblem& problem, Companions companions) {
  const auto pass_us = [&](i64 length) {
    return rates::kLaunchUs +
           static_cast<double>(2 * problem.batch * length * problem.element_bytes()) /
               rates::kMemoryBytesPerUs;
  };
  return (companions.norm ? pass_us(problem.operation.norm_length()) : 0) +
         (companions.scales ? pass_us(statistics_of(problem.options().norm, problem.shape().cols))
                            : 0) +
         (companions.rope || companions.next_norm ? pass_us(problem.shape().rows) : 0);
}

Plan with_gpu_companions(Plan product, const LinearProblem& problem, Companions companions) {
  if (companions.norm) product = with_norm(std::move(product), problem);
  if (companions.scales) product = with_scales(std::move(product), problem);
  if (companions.next_norm) product = with_next_norm(std::move(product), problem);
  return companions.rope ? with_rope(std::move(product), problem) : product;
}

}  // namespace maskforge
