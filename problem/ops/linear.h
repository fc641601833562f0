// Y[batch, N] = activation(X[batch, K] W^T + bias) + residual, with W[N, K] block-sparse.
//
// W may be several matrices of one shape and block, its parts. A gated layer has two, G and then U,
// and gives activation(X G^T + bG) * (X U^T + bU). Each expert has its own part, or two, and takes
// its own run of the batch. The bias has N values for each part, in the order of the parts. Experts
// have no residual.
//
// A norm may come before all this, or after it, and RoPE comes last; see linear_parameters.h.
// With a window, the product is a convolution; see convolution.h.
#pragma once

#include <map>
#include <mutex>

#include "maskforge/linear.h"
#include "problem/mask/slots.h"
#include "problem/operation.h"
#include "problem/ops/convolution.h"

namespace maskforge {

class Linear final : public Operation {
 public:
  static constexpr std::string_view kName = "linear";
  static constexpr std::string_view kTransposedName = "linear_dx";
  static constexpr std::string_view kConvName = "conv";
  static constexpr std::string_view kTransposedConvName = "conv_dx";
  // The slots of a Call. Strides count elements.
  //
  // kEnds is an i32 for each expert: the end of its run, which starts where the one before ended.
  // Later rows are zero. If the ends fall, or lie outside the batch, every output is NaN.
  //
  // FP8 operands have an f32 scale for each kFp8Group values of a row. The scales of one such group
  // of columns are neighbours, token by token, and the stride leads to the next group's.
  //
  // kX is always what W multiplies. With a norm of X it is an output, made from kUnnormed.
  //
  // A deferred norm rests on W (s (x - m) * g + b) = s W (x * g) - s m W g + W b, with a token's
  // mean m and scale s. The layer that writes x also leaves x * g in kWeighted, for the next to
  // take as X, and kYStatistics; neither has a stride. The next one's bias includes W b, and is
  // followed by W g. An RMSNorm has neither m nor b.
  //
  // A token's statistics are f32: the sum of squares of each kStatisticsGroup values. For a
  // LayerNorm those are taken about the group's mean, and the groups' sums follow.
  //
  // kSlots is an i32 for each token: its row of the caches, which have kCacheSlots. A negative one
  // is not written. One past the end is refused on the CPU, and on a GPU makes Q and K NaN.
  enum Buffer {
    kX,
    kW,
    kBias,
    kResidual,
    kY,
    kEnds,
    kXScales,
    kYScales,
    kUnnormed,
    kNormWeight,
    kNormBias,
    kCos,
    kSin,
    kQWeight,
    kKWeight,
    kSlots,
    kKeyCache,
    kValueCache,
    kXStatistics,
    kNextWeight,
    kWeighted,
    kYStatistics,
  };
  enum Scalar {
    kBatch,
    kXStride,
    kResidualStride,
    kYStride,
    kXScalesStride,
    kYScalesStride,
    kUnnormedStride,
    kEpsilon,  // the bits of a double
    kRopeStride,
    kCacheSlots,
  };
  static constexpr i64 kFp8Group = 128;
  static constexpr i64 kStatisticsGroup = 16;

  // How a live operation, or one of experts, finds its weights in the caller's BSR values.
  struct InPlace {
    i64 capacity = 0;         // in blocks
    bool transposed = false;  // they hold W^T
  };

  Linear(const Mask& mask, const LinearParameters& options);
  // A live one. Transposed, `mask` and `slots` are those of the values, which hold W^T.
  Linear(const Mask& mask, const LinearParameters& options, const Slots& slots, bool transposed);
  // A mask for each part. Transposed, each part is transposed by itself.
  Linear(std::vector<Mask> parts, const LinearParameters& options, bool transposed);

  // Of W. Several parts lie one below the other, each filled up to whole blocks, and so do they in
  // every stored mask.
  const Mask& mask() const { return mask_; }
  Shape shape() const { return shape_; }  // of one part: a token's outputs and inputs
  const LinearParameters& options() const { return options_; }
  const std::optional<ConvWindow>& window() const { return window_; }
  i64 x_cols() const { return window_ ? window_->channels : shape_.cols; }  // as X lies in memory
  // Of a tuning point.
  i64 tokens(i64 batch) const { return window_ ? window_->tuned(batch).token_pixels() : batch; }
  i64 norm_length() const { return options_.norm_after ? shape_.rows : shape_.cols; }
  i64 head_size() const { return shape_.rows / options_.all_heads(); }  // with RoPE
  const StoredMask& stored(Layout layout) const;
  // That the layout's weights have beyond those which bytes() counts.
  i64 extra_bytes(Layout layout) const;
  const InPlace& in_place() const { return in_place_; }
  bool reads_in_place() const {
    return options_.live || (options_.experts > 0 && options_.quantization == Quantization::none);
  }
  // If so, slots() says where the values hold each of W's blocks. If not, they are in BSR order.
  bool has_slots() const { return options_.live || in_place_.transposed; }
  std::span<const i32> slots() const { return slots_; }

  std::string name() const override;
  std::string parameters() const override { return canonical_json(options_); }
  std::vector<Mask> masks() const override { return given_; }
  bool is_live() const override { return options_.live; }
  bool is_chained() const override { return options_.chained; }
  std::vector<Layout> layouts() const override;
  bool is_dense(Layout layout) const override;
  std::string weight_format(Layout layout) const override;
  void check_target(const Target& target) const override;
  std::vector<Operand> operands() const override;
  bool check_call(Call& call, const OperandChecks& check) const override;
  i64 batch_of(const Call& call) const override;
  void prepare_on_host(const Call& call) const override;
  TestCase test_case(i64 batch) const override;
  bool has_large_reference() const override { return options_.quantization != Quantization::none; }
  double flop(i64 batch) const override;
  double bytes(i64 batch) const override;

 private:
  std::vector<Mask> given_;
  Mask mask_;
  Shape shape_;
  LinearParameters options_;
  std::optional<ConvWindow> window_;
  InPlace in_place_;
  std::vector<i32> slots_;
  // Worked out when first asked for: a request that hits needs little of it.
  mutable std::mutex mutex_;
  mutable std::vector<Layout> layouts_;
  mutable std::map<Layout, StoredMask> stored_;
};

}  // namespace maskforge
