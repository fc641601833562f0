#include "maskforge/experts.h"

#include "problem/ops/experts.h"
#include "problem/ops/training.h"
#include "runtime/layers/internal.h"
#include "runtime/layers/linear_call.h"
#include "runtime/layers/training_call.h"

namespace maskforge {

struct Experts::State {
  struct Product {
    std::shared_ptr<const Operation> operation;
    KernelSet kernels;
  };

  std::shared_ptr<Engine> engine;
  std::vector<Mask> masks;
  std::map<Pass, Product> products = {};

  template <class Operands>
  void launch(Pass pass, const Operands& operands, const i32* ends, const Workspace& workspace,
              Stream stream) const {
    const auto found = products.find(pass);
    if (found == products.end())
      refuse("{0}: the experts were requested without it; add Pass::{0} to their passes",
             name_of(pass));
    const OperandChecks check(Names<Pass>::kNames.at(static_cast<int>(pass)), engine->device());
    std::optional<Call> call = pass_call(*found->second.operation, operands, check);
    if (!call) return;
    check.pointer("ends", ends, sizeof(i32));
    call->buffers[pass == Pass::weight_gradient ? int{WeightGradient::kEnds} : Linear::kEnds] =
        ends;
    const Kernel& kernel = kernel_for(found->second.kernels, operands.batch);
    call->workspace = check.workspace(workspace, kernel.workspace_bytes(*call));
    kernel.launch(*call, stream);
  }
};

Experts Internal::experts(std::shared_ptr<Engine> engine, const std::vector<Mask>& masks,
                          const ExpertsOptions& options) {
  if (options.passes.empty()) refuse("experts need at least one pass");
  const i64 count = ceil_div(std::ssize(masks), options.gated ? 2 : 1);
  const LinearParameters parameters{.dtype = options.dtype,
                                    .activation = options.activation,
                                    .sm_limit = options.sm_limit,
                                    .threads = options.threads,
                                    .tf32 = options.tf32,
                                    .f32_gradient = options.f32_gradient,
                                    .gated = options.gated,
                                    .experts = static_cast<int>(std::min<i64>(count, INT32_MAX))};
  auto state = std::make_shared<Experts::State>(Experts::State{std::move(engine), masks});
  for (const Pass pass : options.passes) {
    name_of(pass);  // refuses a number that is no pass
    state->products[pass].operation = experts_operation(pass, masks, parameters);
  }
  for (auto& [pass, product] : state->products)
    product.kernels =
        state->engine->request({product.operation, options.batches, {}, options.name});
  return Experts(std::move(state));
}

Experts::Experts(std::shared_ptr<const State> state) : state_(std::move(state)) {}

const std::vector<Mask>& Experts::masks() const { return state_->masks; }

std::vector<KernelInfo> Experts::kernels(Pass pass) const {
  std::vector<KernelInfo> infos;
  if (!state_->products.contains(pass)) return infos;
  for (const Kernel& kernel : state_->products.at(pass).kernels) infos.push_back(kernel.info);
  return infos;
}

std::size_t Experts::workspace_bytes(std::optional<i64> batch) const {
  i64 bytes = 0;
  for (const auto& [pass, product] : state_->products)
    bytes = std::max(bytes, workspace_up_to(product.kernels, batch));
  return bytes;
}

Workspace Experts::make_workspace(std::optional<i64> batch) const {
  return Internal::workspace(state_->engine->device(), static_cast<i64>(workspace_bytes(batch)));
}

void Experts::forward(const ForwardOperands& operands, const i32* ends, const Workspace& workspace,
                      Stream stream) const {
  state_->launch(Pass::forward, operands, ends, workspace, stream);
}

void Experts::input_gradient(const InputGradientOperands& operands, const i32* ends,
                             const Workspace& workspace, Stream stream) const {
  state_->launch(Pass::input_gradient, operands, ends, workspace, stream);
}

void Experts::weight_gradient(const WeightGradientOperands& operands, const i32* ends,
                              const Workspace& workspace, Stream stream) const {
  state_->launch(Pass::weight_gradient, operands, ends, workspace, stream);
}

}  // namespace maskforge
