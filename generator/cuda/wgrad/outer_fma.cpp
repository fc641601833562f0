// The family of the weight gradient that declines nothing; see templates/wgrad/outer_fma.cuh.

#include "base/dtype.h"
#include "generator/cuda/estimate.h"
#include "generator/cuda/tiling.h"
#include "generator/cuda/wgrad/gradient_family.h"

namespace maskforge {
namespace {

using kernels::OuterFmaConfig;

OuterFmaConfig kernel_config(const GradientProblem& problem, const Config& config) {
  return {.gradient = problem.shape(config),
          .patch_rows = config.number("patch_rows"),
          .patch_cols = config.number("patch_cols")};
}

Limits limits_of(const GradientProblem& problem, const OuterFmaConfig& c) {
  const auto tokens = static_cast<double>(problem.run_tokens());
  const auto warps = static_cast<double>(ceil_div(problem.mask.blocks() * c.patches(), 32));
  const double iterations_us = warps * tokens / problem.target.processors / rates::kClocksPerUs;
  const double blocks_in_warp = std::max(1.0, 32.0 / static_cast<double>(c.patches()));
  const int accumulators = c.patch_rows * c.patch_cols;
  const int loads = c.patch_rows + c.patch_cols;
  return {.memory_us = problem.bytes / rates::kMemoryBytesPerUs,
          .shared_us = iterations_us * (c.patch_rows + c.patch_cols * blocks_in_warp),
          .arithmetic_us = iterations_us * (accumulators + 3 * loads + 4) / 4,
          .latency_us = rates::kLaunchUs + tokens / c.gradient.splits *
                                               (accumulators + (accumulators <= 16 ? 150 : 500)) /
                                               rates::kClocksPerUs};
}

class OuterFmaFamily final : public GradientFamily {
  std::string name() const override { return "outer_fma"; }
  bool takes_experts() const override { return true; }

  void offer(const GradientProblem& problem, SearchSpace space, Candidates& found) const override {
    space.vary("patch_rows", even_lengths(problem.mask.block().rows));
    space.vary("patch_cols", even_lengths(problem.mask.block().cols));
    for (const Config& config : space.configs()) {
      const OuterFmaConfig c = kernel_config(problem, config);
      if (c.patch_rows * c.patch_cols * size_of(problem.options().dtype) > 256) continue;
      const Limits limits = limits_of(problem, c);
      const double busy_us =
          rates::overlapped_at(3, limits.shared_us, limits.arithmetic_us, limits.memory_us);
      const double us = rates::overlapped(rates::kLaunchUs + busy_us, limits.latency_us);
      found.push_back({config, us + sum_us(problem, c.gradient.splits), true, limits});
    }
  }

  Plan build(const GradientProblem& problem, const Config& config) const override {
    const OuterFmaConfig c = kernel_config(problem, config);
    const i64 capacity = problem.operation.capacity();
    KernelBuilder kernel(config, Binding::live);
    start_gradient(kernel, "OuterFmaConfig", problem, c.gradient);
    MASKFORGE_FIELDS(kernel, c.patch_rows, c.patch_cols);
    add_blocks(kernel, problem);
    const i64 ctas = std::max<i64>(1, ceil_div(capacity * c.patches(), OuterFmaConfig::kThreads));
    return std::move(kernel).finish(
        {.grid = {Quantity::constant(ctas), Quantity::constant(c.gradient.splits)},
         .threads = OuterFmaConfig::kThreads});
  }
};

}  // namespace

const Family& outer_fma_family() { return instance_of<OuterFmaFamily>(); }

}  // namespace maskforge
