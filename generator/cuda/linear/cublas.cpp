// The dense candidate: the masked matrix through cuBLASLt. It is the yardstick, and it wins where
// a mask is too full or too fine for sparsity to pay.

#include "generator/cuda/estimate.h"
#include "generator/linear_family.h"

namespace maskforge {
namespace {

constexpr i64 kWorkspaceBytes = i64{32} << 20;  // what NVIDIA advises for Hopper

// cuBLASLt has no SiLU and no exact GELU, and it fuses no bias or activation for f64.
bool needs_kernel(const LinearParameters& options) {
  if (options.dtype == DType::f64) return options.bias || options.activation != Activation::none;
  return options.activation != Activation::none && options.activation != Activation::relu;
}

// For some shapes and alignments, cuBLASLt rounds the product to 16 bits before it adds the bias or
// its C operand, and a kernel behind it would always round twice. It adds C before the activation,
// and a kernel behind it cannot add a residual that was Y itself.
bool has_epilogue(const LinearProblem& problem) {
  const LinearParameters& options = problem.options();
  if (options.norm_deferred || (options.residual && options.activation != Activation::none))
    return false;
  return problem.element_bytes() > 2 ||
         !(options.bias || options.residual || needs_kernel(options));
}

Plan finishing_plan(const LinearProblem& problem, const Config& config, Binding binding) {
  constexpr int kThreads = 256;
  const LinearParameters& options = problem.options();
  KernelBuilder kernel(config, binding);
  start_config(kernel, "LinearConfig", {options.dtype, {options.bias, options.activation}});
  add_linear_operands(kernel, problem);
  return std::move(kernel).finish(
      {.grid = token_grid(ceil_div(problem.mask.shape().rows, kThreads), 1), .threads = kThreads});
}

class CublasFamily final : public LinearFamily {
  std::string name() const override { return "cublas"; }

  void offer(const LinearProblem& problem, SearchSpace space, Candidates& found) const override {
    if (problem.layout != Layout::dense || !has_epilogue(problem) ||
        problem.options().sm_limit != 0 ||
        (problem.options().dtype == DType::bf16 && !problem.target.has(Feature::mma))) {
      return;
    }
    const auto [rows, cols] = problem.mask.shape();
    const bool aligned =
        std::min(problem.vector_size(rows), problem.vector_size(cols)) * problem.element_bytes() ==
        16;
    // Unlike our own families, cuBLASLt uses sm_75's tensor cores too, which take only f16.
    const double rate = !problem.has_tensor_cores() && problem.options().dtype != DType::f16
                            ? 0.8 * rates::kFmaFlop
                            : (aligned ? 0.92 * rates::kWgmmaFlop : 0.3 * rates::kMmaFlop) * 2 /
                                  problem.element_bytes();
    const double clocks = 2 * static_cast<double>(problem.batch) *
                          static_cast<double>(rows * cols) / rate / problem.target.processors;
    // Its tiles are large, so a small product takes as long as one tile's K, until that is split.
    const double tile_share = std::min(1.0, static_cast<double>(problem.batch) / 64);
    const double each_col =
        0.93 + (problem.element_bytes() > 2 && !problem.has_tensor_cores() ? 12 * tile_share : 0);
    const double serial = 4500 + each_col * static_cast<double>(std::min<i64>(cols, 6144));
    const double us = (needs_kernel(problem.options()) ? rates::kLaunchUs : 0) +
                      rates::estimate_us({serial, 1.01 * clocks}, problem.memory_us);
    for (const Config& config : space.vary("rank", {0, 1, 2, 3, 4, 5}).configs()) {
      found.push_back({config,
                       us * (1 + 0.065 * std::sqrt(config.number("rank"))),
                       false,
                       {.memory_us = problem.memory_us,
                        .arithmetic_us = clocks / rates::kClocksPerUs,
                        .latency_us = 1.5 * rates::kLaunchUs}});
    }
  }

  Plan build(const LinearProblem& problem, const Config& config, Binding binding) const override {
    const bool fused = !needs_kernel(problem.options());
    const auto [rows, cols] = problem.mask.shape();
    GemmLaunch gemm{.dtype = problem.options().dtype,
                    .activation = fused ? problem.options().activation : Activation::none,
                    .m = {.scalar = Linear::kBatch},
                    .n = Quantity::constant(rows),
                    .k = Quantity::constant(cols),
                    .a = {Linear::kX, {.scalar = Linear::kXStride}},
                    .b = {Linear::kW, Quantity::constant(problem.mask.block().cols)},
                    .d = {Linear::kY, {.scalar = Linear::kYStride}},
                    .tf32 = problem.options().tf32,
                    .rank = config.number("rank")};
    Plan plan = fused ? Plan{.config = config} : finishing_plan(problem, config, binding);
    plan.workspace_bytes = kWorkspaceBytes;
    plan.requirements.push_back({.of_buffer = false, .slot = Linear::kXStride, .least = cols});
    if (fused && problem.options().bias) {
      gemm.bias.buffer = Linear::kBias;
      plan.requirements.push_back({.slot = Linear::kBias, .multiple = 16});
    }
    if (problem.options().residual) {
      gemm.c = {Linear::kResidual, {.scalar = Linear::kResidualStride}};
      plan.requirements.push_back(
          {.of_buffer = false, .slot = Linear::kResidualStride, .least = rows});
    }
    plan.launches.emplace(plan.launches.begin(), gemm);
    return plan;
  }
};

}  // namespace

const Family& cublas_family() { return instance_of<CublasFamily>(); }

}  // namespace maskforge
