#include "maskforge/live_linear.h"

#include "problem/training.h"
#include "problem/weight_gradient.h"
#include "runtime/internal.h"
#include "runtime/linear_call.h"
#include "runtime/live_kernels.h"

namespace maskforge {

struct LiveLinear::State {
  struct Product {
    std::shared_ptr<const Operation> operation;
    LiveKernels kernels;
  };

  std::shared_ptr<Engine> engine;
  Mask mask;
  LinearParameters parameters;
  i64 capacity;
  std::map<Pass, Product> products;

  const Product& product(Pass pass) const {
    const auto found = products.find(pass);
    if (found == products.end())
      refuse("{0}: the layer was requested without it; add Pass::{0} to its passes", name_of(pass));
    return found->second;
  }

  // All of the BSR values, as one row.
  Region values(const OperandChecks& check, std::string_view name, const void* start,
                DType dtype) const {
    constexpr i64 kAlignment = 16;
    if (capacity == 0) return {};
    check.pointer(name, start, kAlignment);
    const i64 count = capacity * mask.block().rows * mask.block().cols;
    return check.matrix(name, start, {1, count}, count, dtype);
  }

  void multiply(Pass pass, const LinearOperands& operands, const void* blocks,
                const Workspace& workspace, Stream stream) const {
    const OperandChecks check(Names<Pass>::kNames.at(static_cast<int>(pass)), engine->device());
    const Product& own = product(pass);
    Call call = linear_call(static_cast<const Linear&>(*own.operation), operands, check);
    call.workspace = check.workspace(workspace, own.kernels.workspace_bytes());
    if (operands.batch == 0) return;
    values(check, "values", blocks, parameters.dtype);
    call.buffers[Linear::kW] = blocks;
    kernel_for(own.kernels.kernels(), operands.batch).launch(call, stream);
  }
};

LiveLinear Internal::live_linear(std::shared_ptr<Engine> engine, const Mask& mask,
                                 const LiveLinearOptions& options) {
  const LinearParameters parameters{.dtype = options.dtype,
                                    .bias = options.bias,
                                    .sm_limit = options.sm_limit,
                                    .threads = options.threads,
                                    .tf32 = options.tf32,
                                    .f32_gradient = options.f32_gradient};
  if (options.passes.empty()) refuse("a live layer needs at least one pass");
  auto state = std::make_unique<LiveLinear::State>(LiveLinear::State{
      std::move(engine), mask, parameters, options.capacity.value_or(mask.blocks())});
  const Mask typical = typical_mask(mask);
  for (const Pass pass : options.passes) {
    name_of(pass);  // refuses a number that is no pass
    const auto operation = live_operation(pass, mask, parameters, state->capacity);
    const Request request{
        live_operation(pass, typical, parameters), options.batches, {}, options.name};
    state->products.insert({pass, {operation, {*state->engine, request, operation}}});
  }
  return LiveLinear(std::move(state));
}

LiveLinear::LiveLinear(std::unique_ptr<State> state) : state_(std::move(state)) {}
LiveLinear::LiveLinear(LiveLinear&&) noexcept = default;
LiveLinear& LiveLinear::operator=(LiveLinear&&) noexcept = default;
LiveLinear::~LiveLinear() = default;

const Mask& LiveLinear::mask() const { return state_->mask; }
i64 LiveLinear::capacity() const { return state_->capacity; }

std::vector<KernelInfo> LiveLinear::kernels(Pass pass) const {
  std::vector<KernelInfo> infos;
  if (!state_->products.contains(pass)) return infos;
  for (const Kernel& kernel : state_->product(pass).kernels.kernels()) infos.push_back(kernel.info);
  return infos;
}

void LiveLinear::set_mask(const Mask& mask) {
  const Mask& old = state_->mask;
  if (mask.shape() != old.shape() || mask.block() != old.block()) {
    refuse("set_mask: the mask is {} in blocks of {}, but the layer is {} in blocks of {}",
           to_string(mask.shape()), to_string(mask.block()), to_string(old.shape()),
           to_string(old.block()));
  }
  std::vector<LiveKernels::Change> changes;
  for (auto& [pass, product] : state_->products) {
    changes.push_back(
        {product.kernels, live_operation(pass, mask, state_->parameters, state_->capacity)});
  }
  LiveKernels::change(state_->engine->device(), changes);
  auto change = changes.begin();
  for (auto& [pass, product] : state_->products) product.operation = (change++)->operation;
  state_->mask = mask;
}

std::size_t LiveLinear::workspace_bytes(Pass pass) const {
  return state_->products.contains(pass) ? state_->product(pass).kernels.workspace_bytes() : 0;
}

std::size_t LiveLinear::workspace_bytes() const {
  std::size_t bytes = 0;
  for (const Pass pass : kPasses) bytes = std::max(bytes, workspace_bytes(pass));
  return bytes;
}

Workspace LiveLinear::make_workspace() const {
  return Internal::workspace(state_->engine->device(), static_cast<i64>(workspace_bytes()));
}

void LiveLinear::forward(const ForwardOperands& operands, const Workspace& workspace,
                         Stream stream) const {
  state_->multiply(Pass::forward,
                   {.x = operands.x,
                    .weights = {},
                    .bias = operands.bias,
                    .y = operands.y,
                    .batch = operands.batch,
                    .x_stride = operands.x_stride,
                    .y_stride = operands.y_stride},
                   operands.values, workspace, stream);
}

void LiveLinear::input_gradient(const InputGradientOperands& operands, const Workspace& workspace,
                                Stream stream) const {
  state_->multiply(Pass::input_gradient,
                   {.x = operands.dy,
                    .weights = {},
                    .y = operands.dx,
                    .batch = operands.batch,
                    .x_stride = operands.dy_stride,
                    .y_stride = operands.dx_stride},
                   operands.values, workspace, stream);
}

void LiveLinear::weight_gradient(const WeightGradientOperands& operands, const Workspace& workspace,
                                 Stream stream) const {
  const OperandChecks check("weight_gradient", state_->engine->device());
  const State::Product& own = state_->product(Pass::weight_gradient);
  const auto& operation = static_cast<const WeightGradient&>(*own.operation);
  const auto [rows, cols] = mask().shape();
  const i64 batch = check.batch(operands.batch);
  const i64 x_stride = check.stride("x", operands.x_stride, cols, 0);
  const i64 dy_stride = check.stride("dy", operands.dy_stride, rows, 0);
  const Call call{{operands.x, operands.dy, operands.dw},
                  {batch, x_stride, dy_stride, operands.accumulate ? 1 : 0},
                  check.workspace(workspace, own.kernels.workspace_bytes())};
  if (capacity() == 0) return;
  const Region dw = state_->values(check, "dw", operands.dw, operation.gradient_dtype());
  if (batch > 0) {
    const DType dtype = operation.options().dtype;
    check.apart("dw", dw, "x", check.matrix("x", operands.x, {batch, cols}, x_stride, dtype));
    check.apart("dw", dw, "dy", check.matrix("dy", operands.dy, {batch, rows}, dy_stride, dtype));
  }
  kernel_for(own.kernels.kernels(), batch).launch(call, stream);
}

}  // namespace maskforge
