// dW = dY[batch, N]^T X[batch, K] in the stored blocks, each in its slot.
// The gradient of spare slots, and past a ragged edge, is zero. Any batch from 0 up is launched.
// With experts, parts and kEnds are as in Linear, and each part sums over its own run of the batch.
#pragma once

#include "problem/ops/linear.h"

namespace maskforge {

class WeightGradient final : public Operation {
 public:
  static constexpr std::string_view kName = "linear_dw";
  static constexpr std::string_view kConvName = "conv_dw";
  // The slots of a Call. Strides count elements. Unless kAccumulate is 0, dW is added to.
  enum Buffer { kX, kDy, kDw, kEnds };
  enum Scalar { kBatch, kXStride, kDyStride, kAccumulate };

  WeightGradient(Mask mask, const LinearParameters& options, Slots slots);
  WeightGradient(std::vector<Mask> parts, const LinearParameters& options);

  const Mask& mask() const { return mask_; }
  Shape shape() const { return given_.front().shape(); }  // of one part
  const LinearParameters& options() const { return options_; }
  // These three are as in Linear.
  const std::optional<ConvWindow>& window() const { return window_; }
  i64 x_cols() const { return window_ ? window_->channels : shape().cols; }
  i64 tokens(i64 batch) const { return window_ ? window_->tuned(batch).token_pixels() : batch; }
  const Slots& slots() const { return slots_; }
  i64 capacity() const { return slots_.capacity(); }
  DType gradient_dtype() const { return options_.f32_gradient ? DType::f32 : options_.dtype; }

  std::string name() const override { return std::string(window_ ? kConvName : kName); }
  std::string parameters() const override { return canonical_json(options_); }
  std::vector<Mask> masks() const override { return given_; }
  bool is_live() const override { return options_.experts == 0; }
  std::vector<Layout> layouts() const override { return {Layout::bsr}; }
  std::vector<Operand> operands() const override;
  bool check_call(Call& call, const OperandChecks& check) const override;
  i64 batch_of(const Call& call) const override;
  TestCase test_case(i64 batch) const override;
  double flop(i64 batch) const override;
  double bytes(i64 batch) const override;

  // A test case that accumulates. Its last input is what dW holds before.
  TestCase accumulating_test_case(i64 batch) const;

 private:
  std::vector<Mask> given_;
  Mask mask_;
  LinearParameters options_;
  std::optional<ConvWindow> window_;
  Slots slots_;
};

}  // namespace maskforge
