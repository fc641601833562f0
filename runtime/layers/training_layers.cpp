// The layers that read BSR values in place, and have three passes: live layers and experts.
#include "maskforge/experts.h"
#include "problem/ops/training.h"
#include "runtime/layers/layer_core.h"

namespace maskforge {
namespace {

using Stride = std::optional<i64>;

Call product_call(const void* x, const void* values, const void* bias, void* y, const i32* ends,
                  i64 batch, Stride x_stride, Stride y_stride) {
  return {{x, values, bias, nullptr, y, ends},
          {batch, x_stride.value_or(kUnset), kUnset, y_stride.value_or(kUnset)}};
}

Call call_of(const ForwardOperands& given, const i32* ends = nullptr) {
  return product_call(given.x, given.values, given.bias, given.y, ends, given.batch, given.x_stride,
                      given.y_stride);
}

Call call_of(const InputGradientOperands& given, const i32* ends = nullptr) {
  return product_call(given.dy, given.values, nullptr, given.dx, ends, given.batch, given.dy_stride,
                      given.dx_stride);
}

Call call_of(const WeightGradientOperands& given, const i32* ends = nullptr) {
  return {{given.x, given.dy, given.dw, ends},
          {given.batch, given.x_stride.value_or(kUnset), given.dy_stride.value_or(kUnset),
           given.accumulate ? 1 : 0}};
}

}  // namespace

LiveLinear Library::live_linear(const Mask& mask, const LiveLinearOptions& options) const {
  LayerSpec spec = spec_of(LayerKind::linear, options);
  spec.linear.live = true;
  spec.capacity = options.capacity;
  return LiveLinear({engine_, std::move(spec), {mask}});
}

LiveLinear::LiveLinear(LayerCore core) : core_(std::make_unique<LayerCore>(std::move(core))) {}
LiveLinear::LiveLinear(LiveLinear&&) noexcept = default;
LiveLinear& LiveLinear::operator=(LiveLinear&&) noexcept = default;
LiveLinear::~LiveLinear() = default;

const Mask& LiveLinear::mask() const { return core_->masks().front(); }
i64 LiveLinear::capacity() const { return core_->spec().capacity.value_or(0); }
LiveLinear LiveLinear::refresh() const { return LiveLinear(core_->refreshed()); }
void LiveLinear::set_mask(const Mask& mask) { core_->set_masks({mask}); }

void LiveLinear::set_mask(const Mask& mask, std::span<const i32> slots) {
  core_->set_masks({mask}, slots);
}

std::vector<KernelInfo> LiveLinear::kernels(Pass pass) const {
  return core_->kernels(pass_as<LayerPass>(pass));
}

std::size_t LiveLinear::workspace_bytes() const { return core_->workspace_bytes(); }

std::size_t LiveLinear::workspace_bytes(Pass pass) const {
  const auto own = pass_as<LayerPass>(pass);
  return core_->has(own) ? core_->workspace_bytes(own, {}) : 0;
}

Workspace LiveLinear::make_workspace() const {
  return core_->make_workspace(core_->workspace_bytes());
}

void LiveLinear::forward(const ForwardOperands& operands, const Workspace& workspace,
                         Stream stream) const {
  core_->launch(LayerPass::forward, call_of(operands), workspace, stream);
}

void LiveLinear::input_gradient(const InputGradientOperands& operands, const Workspace& workspace,
                                Stream stream) const {
  core_->launch(LayerPass::input_gradient, call_of(operands), workspace, stream);
}

void LiveLinear::weight_gradient(const WeightGradientOperands& operands, const Workspace& workspace,
                                 Stream stream) const {
  core_->launch(LayerPass::weight_gradient, call_of(operands), workspace, stream);
}

Experts Library::experts(const std::vector<Mask>& masks, const ExpertsOptions& options) const {
  return Experts({engine_, spec_of(LayerKind::experts, options), masks});
}

Experts::Experts(LayerCore core) : core_(std::make_shared<LayerCore>(std::move(core))) {}

const std::vector<Mask>& Experts::masks() const { return core_->masks(); }
Experts Experts::refresh() const { return Experts(core_->refreshed()); }

std::vector<KernelInfo> Experts::kernels(Pass pass) const {
  return core_->kernels(pass_as<LayerPass>(pass));
}

std::size_t Experts::workspace_bytes(std::optional<i64> batch) const {
  return core_->workspace_bytes(batch);
}

Workspace Experts::make_workspace(std::optional<i64> batch) const {
  return core_->make_workspace(core_->workspace_bytes(batch));
}

void Experts::forward(const ForwardOperands& operands, const i32* ends, const Workspace& workspace,
                      Stream stream) const {
  core_->launch(LayerPass::forward, call_of(operands, ends), workspace, stream);
}

void Experts::input_gradient(const InputGradientOperands& operands, const i32* ends,
                             const Workspace& workspace, Stream stream) const {
  core_->launch(LayerPass::input_gradient, call_of(operands, ends), workspace, stream);
}

void Experts::weight_gradient(const WeightGradientOperands& operands, const i32* ends,
                              const Workspace& workspace, Stream stream) const {
  core_->launch(LayerPass::weight_gradient, call_of(operands, ends), workspace, stream);
}

}  // namespace maskforge
