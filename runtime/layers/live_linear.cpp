#include "maskforge/live_linear.h"

#include "problem/ops/training.h"
#include "runtime/layers/internal.h"
#include "runtime/layers/live_kernels.h"
#include "runtime/layers/training_call.h"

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

  void set_mask(const Mask& next, std::optional<std::span<const i32>> slots) {
    if (next.shape() != mask.shape() || next.block() != mask.block()) {
      refuse("set_mask: the mask is {} in blocks of {}, but the layer is {} in blocks of {}",
             to_string(next.shape()), to_string(next.block()), to_string(mask.shape()),
             to_string(mask.block()));
    }
    std::vector<LiveKernels::Change> changes;
    for (auto& [pass, each] : products)
      changes.push_back({each.kernels, live_operation(pass, next, parameters, capacity, slots)});
    LiveKernels::change(engine->device(), changes);
    auto change = changes.begin();
    for (auto& [pass, each] : products) each.operation = (change++)->operation;
    mask = next;
  }

  template <class Operands>
  void launch(Pass pass, const Operands& operands, const Workspace& workspace,
              Stream stream) const {
    const OperandChecks check(Names<Pass>::kNames.at(static_cast<int>(pass)), engine->device());
    const Product& own = product(pass);
    std::optional<Call> call = pass_call(*own.operation, operands, check);
    void* const scratch = check.workspace(workspace, own.kernels.workspace_bytes());
    if (!call) return;
    call->workspace = scratch;
    kernel_for(own.kernels.kernels(), operands.batch).launch(*call, stream);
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

void LiveLinear::set_mask(const Mask& mask) { state_->set_mask(mask, std::nullopt); }

void LiveLinear::set_mask(const Mask& mask, std::span<const i32> slots) {
  state_->set_mask(mask, slots);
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
  state_->launch(Pass::forward, operands, workspace, stream);
}

void LiveLinear::input_gradient(const InputGradientOperands& operands, const Workspace& workspace,
                                Stream stream) const {
  state_->launch(Pass::input_gradient, operands, workspace, stream);
}

void LiveLinear::weight_gradient(const WeightGradientOperands& operands, const Workspace& workspace,
                                 Stream stream) const {
  state_->launch(Pass::weight_gradient, operands, workspace, stream);
}

}  // namespace maskforge
