#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "maskforge/export.h"
#include "maskforge/layer.h"
#include "maskforge/mask.h"
#include "maskforge/types.h"

namespace maskforge {

// Y[batch, N] = activation(X[batch, K] W^T + bias) + residual, with W[N, K] block-sparse.
struct LinearOptions {
  DType dtype = DType::bf16;  // of every operand; accumulators are f32, or f64 for f64
  // The tuning points, each rounded up to a power of two. A layer runs any batch: with the kernel
  // of the next point up, else of the largest. If empty: the points that the database has for this
  // layer, or 1, 128 and 4096 if it has none.
  std::vector<std::int64_t> batches = {};
  bool bias = false;
  Activation activation = Activation::none;
  bool residual = false;
  bool compact = false;  // never fill the weights up to a dense matrix, or nearly one
  int layouts = 1;       // 2 lets different batches use differently packed copies of the weights
  int sm_limit = 0;      // persistent kernels use at most this many SMs; 0 means all
  int threads = 0;       // the most on a CPU; 0 means one for each core the process may use
  bool tf32 = false;     // with f32: tensor cores may round X and W to 11 significant bits
  // Integer weights have a scale, and perhaps a zero point, for each `group` columns of a row. With
  // FP8, W has a scale for each block, and `dtype` is that of the bias, the residual and Y.
  Quantization quantization = Quantization::none;
  int group = 128;
  bool zero_points = false;
  bool fp8_output = false;  // Y is FP8 too, with scales, as the next FP8 layer takes it
  std::string name = {};    // recorded with a miss

  // X is normalized before the product, or with `norm_after`, Y after the residual.
  Norm norm = Norm::none;
  bool norm_after = false;
  // With heads, Y is Q, K and V side by side. Q and K get RoPE, after an RMSNorm of each head if
  // `qk_norm`, and K and V may also go to a cache.
  int rope_heads = 0;
  int rope_key_heads = 0;
  bool qk_norm = false;
  bool keep_layout = false;  // only plain BSR, so that values can be packed where they lie
  bool chained = false;      // launches will be chained, so tune them that way
  Objective objective = Objective::time;

  // Promises of zeros within the stored blocks, which a GPU then skips in f16 and bf16. pack()
  // refuses values that break them.
  bool two_of_four = false;  // of each four neighbours in a row, at most two are not zero
  int nonzero_percent = 0;   // unless 0, at most this share of the values is not zero

  // A norm between two layers, without a pass of its own, in bf16 or f32. The first has it as its
  // `next_norm`, and the second as its `norm`, with `norm_deferred`; see DeferredOperands.
  Norm next_norm = Norm::none;
  bool norm_deferred = false;
};

// Row-major values in host or device memory: the dense matrix {N, K}, whose entries outside the
// mask are ignored, or BSR values {blocks, block rows, block columns}.
struct Values {
  const void* data = nullptr;
  DType dtype = DType::f32;
  std::vector<std::int64_t> shape = {};
};

struct QuantizedValues;  // maskforge/quantize.h

// Vectors have a value for each of those that are normalized.
struct NormOperands {
  const void* weight = nullptr;
  const void* bias = nullptr;          // of Norm::layer
  std::optional<double> epsilon = {};  // must be given, also for qk_norm
  void* normed = nullptr;              // receives the normalized X, unless norm_after
  std::optional<std::int64_t> normed_stride = {};
};

// A layer with a `next_norm` also writes Y times that norm's weight, and Y's statistics. One with
// `norm_deferred` takes those as X and `x_statistics`, and of NormOperands only the epsilon. For
// Norm::layer, its bias must include W times the norm's bias, and be followed by W times its
// weight.
struct DeferredOperands {
  const void* next_weight = nullptr;
  void* weighted = nullptr;       // {batch, N}, contiguous
  float* y_statistics = nullptr;  // {batch, statistics_of(next_norm, N)}
  const float* x_statistics = nullptr;
};

// The floats that a token with so many values has.
constexpr std::int64_t statistics_of(Norm norm, std::int64_t length) {
  return norm == Norm::none ? 0 : (norm == Norm::layer ? 2 : 1) * ((length + 15) / 16);
}

// With h half a head, value i becomes y[i] cos[i] - y[i + h] sin[i], and value i + h becomes
// y[i + h] cos[i + h] + y[i] sin[i + h].
struct RopeOperands {
  const void* cos = nullptr;  // both {batch, head size}
  const void* sin = nullptr;
  std::optional<std::int64_t> stride = {};
  const void* q_weight = nullptr;  // of qk_norm; both {head size}
  const void* k_weight = nullptr;
  // The caches are {cache_slots, key heads, head size}, and each token has its slot. A negative one
  // is not written. One past the end is refused on the CPU, and on a GPU makes Q and K NaN.
  const std::int32_t* slots = nullptr;
  void* key_cache = nullptr;
  void* value_cache = nullptr;
  std::int64_t cache_slots = 0;
};

// Pointers to the device's memory, aligned to an element. Strides are the elements from one row to
// the next, and default to the row's length. The residual may be y itself; nothing else may overlap
// y.
struct LinearOperands {
  const void* x = nullptr;
  const Weights& weights;
  const void* bias = nullptr;  // a gated layer's has that of G, and then that of U
  const void* residual = nullptr;
  void* y = nullptr;
  std::int64_t batch = -1;  // must be given
  std::optional<std::int64_t> x_stride = {};
  std::optional<std::int64_t> residual_stride = {};
  std::optional<std::int64_t> y_stride = {};
  // On sm_90 and later, lets the kernel start, and read its weights, while the kernel before it in
  // the stream still runs. No kernel that is still in the stream may be writing the weights, or
  // those of a norm.
  bool chained = false;
  // An FP8 operand's f32 scales, one for each 128 values of a row, as {groups, batch}: the stride
  // leads from one group to the next, and defaults to the batch.
  const float* x_scales = nullptr;
  float* y_scales = nullptr;
  std::optional<std::int64_t> x_scales_stride = {};
  std::optional<std::int64_t> y_scales_stride = {};
  NormOperands norm = {};
  RopeOperands rope = {};
  const std::int32_t* ends = nullptr;  // of quantized experts; see maskforge/experts.h
  DeferredOperands deferred = {};
};

// Immutable and cheap to copy. Any number of threads and streams may run one layer at once, each
// with its own workspace.
class MASKFORGE_API LinearLayer {
 public:
  const Mask& mask() const;  // a gated layer's has G, filled up to whole blocks, above U
  const std::vector<KernelInfo>& kernels() const;  // one for each tuning point, ascending

  // A new layer with the winners that the databases now have for this one's weight layout, and this
  // one's kernels where they have none. It takes the same weights, but may need a larger workspace.
  // This layer and its captured graphs stay valid. It never compiles or tunes.
  [[nodiscard]] LinearLayer refresh() const;

  // Converts to the layer's type and layout. Waits for the device's work before, and for the copy.
  Weights pack(const Values& values) const;
  // The same into weights_bytes() of the caller's memory, aligned to 256 bytes, or 64 on a CPU.
  // With `keep_layout`, that may be where BSR values of the layer's type lie already, G's before
  // U's.
  Weights pack(const Values& values, void* memory) const;
  // Those two quantize, if the layer is quantized. This one takes codes and scales as they are.
  Weights pack(const QuantizedValues& values) const;
  Weights pack(const QuantizedValues& values, void* memory) const;
  // For a gated layer.
  Weights pack(const Values& gate, const Values& up) const;
  Weights pack(const Values& gate, const Values& up, void* memory) const;
  // For quantized experts: a matrix for each mask.
  Weights pack_experts(const std::vector<Values>& matrices) const;
  Weights pack_experts(const std::vector<Values>& matrices, void* memory) const;
  std::size_t weights_bytes() const;

  // Often none is needed. For FP8 output or a deferred norm on a GPU it may grow with the batch,
  // and is then enough up to the given one, or else up to the largest tuning point.
  Workspace make_workspace(std::optional<std::int64_t> batch = {}) const;
  std::size_t workspace_bytes(std::optional<std::int64_t> batch = {}) const;

  // Enqueues the product. Never compiles, allocates, synchronises or reads the database, so it can
  // be captured in a CUDA graph. On the CPU it ignores the stream, and returns when y is complete.
  void run(const LinearOperands& operands, const Workspace& workspace = {},
           Stream stream = nullptr) const;

 private:
  friend class Library;
  explicit LinearLayer(LayerCore core);
  std::shared_ptr<const LayerCore> core_;
};

}  // namespace maskforge
