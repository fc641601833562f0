#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "maskforge/export.h"
#include "maskforge/linear.h"
#include "maskforge/live_linear.h"

namespace maskforge {

// Y = activation(conv(X, W) + bias) + residual, on channels-last images {batch, height, width,
// channels}. The mask is of W as {output channels, kernel_height x kernel_width x input channels},
// with each tap's channels filled up to whole blocks. In one dimension, all heights are 1.
struct ConvOptions {
  DType dtype = DType::bf16;
  int kernel_height = 1;
  int kernel_width = 0;  // must be given
  int stride_height = 1;
  int stride_width = 1;
  int padding_height = 0;  // zeros on either side
  int padding_width = 0;
  int dilation_height = 1;
  int dilation_width = 1;
  int channels = 0;  // of X; by default all that the mask has for a tap
  // What to tune for: so many images of this size. A layer runs any number of any size, with the
  // kernel of the next point up in pixels. By default the size that gives 16 x 16 outputs, and the
  // points that the database has, or else 1, 16 and 256.
  int image_height = 0;
  int image_width = 0;
  std::vector<std::int64_t> batches = {};
  bool bias = false;
  Activation activation = Activation::none;
  bool residual = false;
  // For training, as LiveLinear: it reads BSR values in place, has both gradients, may change its
  // mask, and fuses only a bias.
  bool live = false;
  std::optional<std::int64_t> capacity = {};
  bool f32_gradient = false;
  // As in LinearOptions.
  int sm_limit = 0;
  int threads = 0;
  bool tf32 = false;
  bool chained = false;
  std::string name = {};
  Objective objective = Objective::time;
};

// Of the layer's input, in every pass.
struct ImageBatch {
  std::int64_t batch = -1;
  std::int64_t height = 1;
  std::int64_t width = -1;
};

// Strides are the elements from one pixel to the next, and default to the channels. The residual
// may be y itself; nothing else may overlap y.
struct ConvOperands {
  ImageBatch images;
  const void* x = nullptr;
  const Weights* weights = nullptr;
  const void* values = nullptr;  // of a live layer, in place of the weights
  const void* bias = nullptr;
  const void* residual = nullptr;
  void* y = nullptr;
  std::optional<std::int64_t> x_stride = {};
  std::optional<std::int64_t> residual_stride = {};
  std::optional<std::int64_t> y_stride = {};
  bool chained = false;
};

struct ConvInputGradientOperands {
  ImageBatch images;
  const void* dy = nullptr;
  const void* values = nullptr;
  void* dx = nullptr;
  std::optional<std::int64_t> dy_stride = {};
  std::optional<std::int64_t> dx_stride = {};
};

struct ConvWeightGradientOperands {
  ImageBatch images;
  const void* x = nullptr;
  const void* dy = nullptr;
  void* dw = nullptr;
  std::optional<std::int64_t> x_stride = {};
  std::optional<std::int64_t> dy_stride = {};
  bool accumulate = false;
};

// Each method does what LinearLayer's or LiveLinear's of that name does.
class MASKFORGE_API ConvLayer {
 public:
  ConvLayer(ConvLayer&&) noexcept;
  ConvLayer& operator=(ConvLayer&&) noexcept;
  ~ConvLayer();

  const Mask& mask() const;
  std::vector<KernelInfo> kernels(Pass pass = Pass::forward) const;
  [[nodiscard]] ConvLayer refresh() const;
  // Of Y, for such an X.
  ImageBatch output(const ImageBatch& input) const;

  // Dense values have the mask's shape.
  Weights pack(const Values& values) const;
  Weights pack(const Values& values, void* memory) const;
  std::size_t weights_bytes() const;
  // It does not grow with the images.
  Workspace make_workspace() const;
  std::size_t workspace_bytes() const;

  void run(const ConvOperands& operands, const Workspace& workspace = {},
           Stream stream = nullptr) const;

  // The rest is for a live layer.
  void input_gradient(const ConvInputGradientOperands& operands, const Workspace& workspace = {},
                      Stream stream = nullptr) const;
  void weight_gradient(const ConvWeightGradientOperands& operands, const Workspace& workspace = {},
                       Stream stream = nullptr) const;
  void set_mask(const Mask& mask);
  void set_mask(const Mask& mask, std::span<const std::int32_t> slots);

 private:
  friend class Library;
  explicit ConvLayer(LayerCore core);
  std::unique_ptr<LayerCore> core_;
};

}  // namespace maskforge
