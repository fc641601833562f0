#include "generator/linear_family.h"

#include <numeric>

#include "problem/dtype.h"

namespace maskforge {

int LinearProblem::element_bytes() const { return size_of(options().dtype); }

int LinearProblem::processors() const {
  const int limit = options().sm_limit;
  return limit > 0 ? std::min(limit, target.processors) : target.processors;
}

bool LinearProblem::suits_tensor_cores() const {
  return target.capability() >= 80 && element_bytes() == 2 && mask.block().rows % 16 == 0 &&
         mask.block().cols % 16 == 0;
}

int LinearProblem::vector_size(i64 row_length) const {
  return static_cast<int>(std::gcd(row_length, 16 / element_bytes()));
}

kernels::Epilogue LinearProblem::epilogue() const {
  return {options().bias, static_cast<kernels::Activation>(options().activation),
          options().residual};
}

std::vector<Candidate> LinearFamily::candidates(const Problem& problem,
                                                const Target& target) const {
  const auto* const linear = dynamic_cast<const Linear*>(problem.operation.get());
  if (linear == nullptr) return {};
  std::vector<Candidate> all;
  for (const Layout layout : linear->layouts()) {
    std::ranges::move(offer({*linear, layout, linear->stored(layout), problem.batch, target},
                            {name(), layout, {}}),
                      std::back_inserter(all));
  }
  return all;
}

Plan LinearFamily::plan(const Problem& problem, const Target& target, const Config& config,
                        Binding binding) const {
  const auto& linear = dynamic_cast<const Linear&>(*problem.operation);
  return build({linear, config.layout, linear.stored(config.layout), problem.batch, target}, config,
               binding);
}

void start_config(KernelBuilder& kernel, std::string type, const LinearProblem& problem) {
  const LinearParameters& options = problem.options();
  kernel.set_config(std::move(type));
  kernel.field("element", "Element::" + name_of(options.dtype));
  kernel.field("epilogue",
               fmt::format("{{.bias = {}, .activation = Activation::{}, .residual = {}}}",
                           options.bias, name_of(options.activation), options.residual));
}

void add_linear_operands(KernelBuilder& kernel, const LinearProblem& problem) {
  kernel.input("x", Linear::kX);
  kernel.scalar("x_stride", Linear::kXStride);
  kernel.input("w", Linear::kW);
  if (problem.options().bias) kernel.input("bias", Linear::kBias);
  if (problem.options().residual) {
    kernel.input("residual", Linear::kResidual);
    kernel.scalar("residual_stride", Linear::kResidualStride);
  }
  kernel.output("y", Linear::kY);
  kernel.scalar("y_stride", Linear::kYStride);
  kernel.scalar("batch", Linear::kBatch);
  kernel.constant("rows", problem.mask.shape().rows);
  kernel.constant("cols", problem.mask.shape().cols);
  kernel.next_struct();
}

void require_alignment(KernelBuilder& kernel, const LinearProblem& problem, int x_vector,
                       int y_vector) {
  const auto require = [&](int buffer, std::optional<int> stride, i64 vector) {
    if (vector == 1) return;
    kernel.require(
        {.of_buffer = true, .slot = buffer, .multiple = vector * problem.element_bytes()});
    if (stride) kernel.require({.of_buffer = false, .slot = *stride, .multiple = vector});
  };
  require(Linear::kX, Linear::kXStride, x_vector);
  require(Linear::kY, Linear::kYStride, y_vector);
  if (problem.options().bias) require(Linear::kBias, std::nullopt, y_vector);
  if (problem.options().residual) require(Linear::kResidual, Linear::kResidualStride, y_vector);
}

std::array<Quantity, 3> token_grid(i64 ctas, i64 tokens) {
  constexpr i64 kMaxGridY = 65535;
  return {Quantity::constant(ctas),
          {.scalar = Linear::kBatch, .divisor = tokens, .limit = kMaxGridY},
          {.scalar = Linear::kBatch, .divisor = tokens * kMaxGridY}};
}

}  // namespace maskforge
