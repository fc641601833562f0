// The dense candidate: the masked matrix through cuBLASLt. It is the yardstick, and it wins where
// a mask is too full or too fine for sparsity to pay.

#include "generator/rates.h"
#include "problem/dtype.h"

namespace maskforge {
namespace {

constexpr i64 kWorkspaceBytes = i64{32} << 20;  // what NVIDIA advises for Hopper

// cuBLASLt adds its C operand before the activation, and for some shapes only after it has rounded
// the product to 16 bits. It has no SiLU and no exact GELU, and it fuses no epilogue for f64.
bool has_epilogue(const LinearParameters& options) {
  if (options.residual && size_of(options.dtype) == 2) return false;
  if (options.dtype == DType::f64 && options.bias) return false;
  return options.activation == Activation::none ||
         (options.activation == Activation::relu && !options.residual &&
          options.dtype != DType::f64);
}

class CublasFamily final : public LinearFamily {
  std::string name() const override { return "cublas"; }

  std::vector<Candidate> offer(const LinearProblem& problem, const Config& base) const override {
    if (problem.layout != Layout::dense || !has_epilogue(problem.options()) ||
        problem.options().sm_limit != 0 ||
        (problem.options().dtype == DType::bf16 && problem.target.capability() < 80)) {
      return {};
    }
    const auto [rows, cols] = problem.mask.shape();
    const bool aligned = problem.vector_size(rows) == 8 && problem.vector_size(cols) == 8;
    const double rate = problem.element_bytes() > 2 ? 0.8 * rates::kFmaFlop
                        : aligned                   ? 0.92 * rates::kWgmmaFlop
                                                    : 0.3 * rates::kMmaFlop;
    const double clocks = 2 * static_cast<double>(problem.batch) *
                          static_cast<double>(rows * cols) / rate / problem.target.processors;
    return {{base, 1.3 * rates::kLaunchUs +
                       rates::overlapped(clocks / rates::kClocksPerUs, rates::memory_us(problem))}};
  }

  Plan build(const LinearProblem& problem, const Config& config,
             Binding /*binding*/) const override {
    const auto [rows, cols] = problem.mask.shape();
    GemmLaunch gemm{.dtype = problem.options().dtype,
                    .activation = problem.options().activation,
                    .m = {.scalar = Linear::kBatch},
                    .n = Quantity::constant(rows),
                    .k = Quantity::constant(cols),
                    .a = {Linear::kX, {.scalar = Linear::kXStride}},
                    .b = {Linear::kW, Quantity::constant(problem.mask.block().cols)},
                    .d = {Linear::kY, {.scalar = Linear::kYStride}}};
    Plan plan{.config = config, .workspace_bytes = kWorkspaceBytes};
    plan.requirements.push_back({.of_buffer = false, .slot = Linear::kXStride, .least = cols});
    if (problem.options().bias) {
      gemm.bias.buffer = Linear::kBias;
      plan.requirements.push_back({.slot = Linear::kBias, .multiple = 16});
    }
    if (problem.options().residual) {
      gemm.c = {Linear::kResidual, {.scalar = Linear::kResidualStride}};
      plan.requirements.push_back(
          {.of_buffer = false, .slot = Linear::kResidualStride, .least = rows});
    }
    plan.launches.emplace_back(gemm);
    return plan;
  }
};

}  // namespace

const Family& cublas_family() {
  static const CublasFamily kFamily;
  return kFamily;
}

}  // namespace maskforge
