#include "maskforge/conv.h"
#include "problem/ops/training.h"
#include "runtime/layers/layer_core.h"

namespace maskforge {
namespace {

Call with_images(Call call, const ImageBatch& images) {
  call.scalars[ConvWindow::kImages] = images.batch;
  call.scalars[ConvWindow::kHeight] = images.height;
  call.scalars[ConvWindow::kWidth] = images.width;
  return call;
}

}  // namespace

ConvLayer Library::conv(const Mask& mask, const ConvOptions& options) const {
  if (options.capacity && !options.live) refuse("a capacity applies only to live layers");
  LayerSpec spec = spec_of(LayerKind::conv, options);
  spec.capacity = options.capacity;
  return ConvLayer({engine_, std::move(spec), {mask}});
}

ConvLayer::ConvLayer(LayerCore core) : core_(std::make_unique<LayerCore>(std::move(core))) {}
ConvLayer::ConvLayer(ConvLayer&&) noexcept = default;
ConvLayer& ConvLayer::operator=(ConvLayer&&) noexcept = default;
ConvLayer::~ConvLayer() = default;

const Mask& ConvLayer::mask() const { return core_->masks().front(); }
ConvLayer ConvLayer::refresh() const { return ConvLayer(core_->refreshed()); }
std::size_t ConvLayer::weights_bytes() const { return core_->packer().bytes(); }
std::size_t ConvLayer::workspace_bytes() const { return core_->workspace_bytes(); }
void ConvLayer::set_mask(const Mask& mask) { core_->set_masks({mask}); }

void ConvLayer::set_mask(const Mask& mask, std::span<const i32> slots) {
  core_->set_masks({mask}, slots);
}

std::vector<KernelInfo> ConvLayer::kernels(Pass pass) const {
  return core_->kernels(pass_as<LayerPass>(pass));
}

ImageBatch ConvLayer::output(const ImageBatch& input) const {
  const Images images = ConvWindow(core_->spec().linear, mask(), false)
                            .images(input.batch, {input.height, input.width});
  return {images.count, images.tokens.rows, images.tokens.cols};
}

Workspace ConvLayer::make_workspace() const {
  return core_->make_workspace(core_->workspace_bytes());
}

Weights ConvLayer::pack(const Values& values) const {
  return core_->packer().pack({&values, 1}, std::nullopt);
}

Weights ConvLayer::pack(const Values& values, void* memory) const {
  return core_->packer().pack({&values, 1}, memory);
}

void ConvLayer::run(const ConvOperands& operands, const Workspace& workspace, Stream stream) const {
  Call call = with_images(
      {.buffers = {operands.x, operands.values, operands.bias, operands.residual, operands.y},
       .scalars = {0, operands.x_stride.value_or(kUnset), operands.residual_stride.value_or(kUnset),
                   operands.y_stride.value_or(kUnset)},
       .chained = operands.chained},
      operands.images);
  core_->launch(LayerPass::forward, call, workspace, stream, operands.weights);
}

void ConvLayer::input_gradient(const ConvInputGradientOperands& operands,
                               const Workspace& workspace, Stream stream) const {
  const Call call{
      {operands.dy, operands.values, nullptr, nullptr, operands.dx},
      {0, operands.dy_stride.value_or(kUnset), kUnset, operands.dx_stride.value_or(kUnset)}};
  core_->launch(LayerPass::input_gradient, with_images(call, operands.images), workspace, stream);
}

void ConvLayer::weight_gradient(const ConvWeightGradientOperands& operands,
                                const Workspace& workspace, Stream stream) const {
  const Call call{{operands.x, operands.dy, operands.dw},
                  {0, operands.x_stride.value_or(kUnset), operands.dy_stride.value_or(kUnset),
                   operands.accumulate ? 1 : 0}};
  core_->launch(LayerPass::weight_gradient, with_images(call, operands.images), workspace, stream);
}

}  // namespace maskforge
