#include <bit>

#include "maskforge/linear.h"
#include "problem/weights/quantized.h"
#include "runtime/layers/layer_core.h"

namespace maskforge {
namespace {

LayerSpec packed_spec(LayerKind op, const LinearOptions& options) {
  LayerSpec spec = spec_of(op, options);
  spec.linear = parameters_of(options);
  return spec;
}

}  // namespace

LinearLayer Library::linear(const Mask& mask, const LinearOptions& options) const {
  return LinearLayer({engine_, packed_spec(LayerKind::linear, options), {mask}});
}

LinearLayer Library::gated_linear(const Mask& gate, const Mask& up,
                                  const LinearOptions& options) const {
  return LinearLayer({engine_, packed_spec(LayerKind::gated, options), {gate, up}});
}

LinearLayer Library::quantized_experts(const std::vector<Mask>& masks, const LinearOptions& options,
                                       bool gated) const {
  if (options.quantization == Quantization::none)
    refuse("quantized_experts: the options name no quantization; plain ones come from experts()");
  LayerSpec spec = packed_spec(LayerKind::experts, options);
  spec.linear.gated = gated;
  return LinearLayer({engine_, std::move(spec), masks});
}

LinearLayer::LinearLayer(LayerCore core) : core_(std::make_shared<LayerCore>(std::move(core))) {}

LinearLayer LinearLayer::refresh() const { return LinearLayer(core_->refreshed()); }
const Mask& LinearLayer::mask() const { return core_->packer().mask(); }
std::size_t LinearLayer::weights_bytes() const { return core_->packer().bytes(); }

const std::vector<KernelInfo>& LinearLayer::kernels() const {
  return core_->kernels(LayerPass::forward);
}

std::size_t LinearLayer::workspace_bytes(std::optional<i64> batch) const {
  return core_->workspace_bytes(batch);
}

Workspace LinearLayer::make_workspace(std::optional<i64> batch) const {
  return core_->make_workspace(core_->workspace_bytes(batch));
}

Weights LinearLayer::pack(const Values& values) const {
  return core_->packer().pack({&values, 1}, std::nullopt);
}

Weights LinearLayer::pack(const Values& values, void* memory) const {
  return core_->packer().pack({&values, 1}, memory);
}

Weights LinearLayer::pack(const QuantizedValues& values) const {
  return core_->packer().pack(values, std::nullopt);
}

Weights LinearLayer::pack(const QuantizedValues& values, void* memory) const {
  return core_->packer().pack(values, memory);
}

Weights LinearLayer::pack(const Values& gate, const Values& up) const {
  return core_->packer().pack(std::array{gate, up}, std::nullopt);
}

Weights LinearLayer::pack(const Values& gate, const Values& up, void* memory) const {
  return core_->packer().pack(std::array{gate, up}, memory);
}

Weights LinearLayer::pack_experts(const std::vector<Values>& matrices) const {
  return core_->packer().pack(matrices, std::nullopt);
}

Weights LinearLayer::pack_experts(const std::vector<Values>& matrices, void* memory) const {
  return core_->packer().pack(matrices, memory);
}

void LinearLayer::run(const LinearOperands& operands, const Workspace& workspace,
                      Stream stream) const {
  const NormOperands& norm = operands.norm;
  const RopeOperands& rope = operands.rope;
  const DeferredOperands& deferred = operands.deferred;
  Call call{
      .buffers = {operands.x,
                  nullptr,
                  operands.bias,
                  operands.residual,
                  operands.y,
                  operands.ends,
                  operands.x_scales,
                  operands.y_scales,
                  norm.normed,
                  norm.weight,
                  norm.bias,
                  rope.cos,
                  rope.sin,
                  rope.q_weight,
                  rope.k_weight,
                  rope.slots,
                  rope.key_cache,
                  rope.value_cache,
                  deferred.x_statistics,
                  deferred.next_weight,
                  deferred.weighted,
                  deferred.y_statistics},
      .scalars = {operands.batch, operands.x_stride.value_or(kUnset),
                  operands.residual_stride.value_or(kUnset), operands.y_stride.value_or(kUnset),
                  operands.x_scales_stride.value_or(kUnset),
                  operands.y_scales_stride.value_or(kUnset), norm.normed_stride.value_or(kUnset),
                  norm.epsilon ? std::bit_cast<i64>(*norm.epsilon) : kUnset,
                  rope.stride.value_or(kUnset), rope.cache_slots},
      .chained = operands.chained};
  if (core_->spec().linear.norms_x()) {
    std::swap(call.buffers[Linear::kX], call.buffers[Linear::kUnnormed]);
    std::swap(call.scalars[Linear::kXStride], call.scalars[Linear::kUnnormedStride]);
  }
  core_->launch(LayerPass::forward, call, workspace, stream, &operands.weights);
}

}  // namespace maskforge
