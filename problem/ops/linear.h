// Y[batch, N] = activation(X[batch, K] W^T + bias) + residual, with W[N, K] block-sparse.
//
// W may be several matrices of one shape and block, its parts. A gated layer has two, G and then U,
// and gives activation(X G^T + bG) * (X U^T + bU). Each expert has its own part, or two, and takes
// its own run of the batch. The bias has N values for each part, in the order of the parts. Neither
// has a residual, or is quantized.
#pragma once

#include <map>
#include <mutex>

#include "base/limits.h"
#include "problem/mask/slots.h"
#include "problem/operation.h"
#include "problem/ops/field_table.h"
#include "problem/target.h"

namespace maskforge {

constexpr int kMaxExperts = 1024;

struct LinearParameters {
  DType dtype = DType::bf16;
  bool bias = false;
  Activation activation = Activation::none;
  bool residual = false;
  int sm_limit = 0;
  int threads = 0;
  bool tf32 = false;
  bool live = false;
  bool f32_gradient = false;
  bool gated = false;
  int experts = 0;
  Quantization quantization = Quantization::none;
  int group = 0;  // of integer weights: the columns that share a scale
  bool zero_points = false;
  bool fp8_output = false;

  template <class Visit>
  static void fields(Visit field) {
    constexpr unsigned kLinear = kinds(LayerKind::linear);
    constexpr unsigned kExperts = kinds(LayerKind::experts);
    constexpr unsigned kProducts = kLinear | kinds(LayerKind::gated) | kExperts;
    field(MASKFORGE_FIELD(dtype), {.always = true});
    field(MASKFORGE_FIELD(tf32), {kProducts, "With f32: let tensor cores round X and W to tf32"});
    // The epilogue
    field(MASKFORGE_FIELD(bias), {kProducts, "Add a bias before the activation"});
    field(MASKFORGE_FIELD(activation), {kProducts});
    field(MASKFORGE_FIELD(residual), {kLinear, "Add a residual after the activation"});
    field(MASKFORGE_FIELD(fp8_output), {kLinear, "FP8 weights: Y is FP8 too, with scales"});
    field(MASKFORGE_FIELD(f32_gradient), {kLinear | kExperts, "With a 16-bit type: dW is f32"});
    // The weight format
    field(MASKFORGE_FIELD(live),
          {kLinear | kinds(LayerKind::attention), "For any mask of like density, as in training"});
    field(MASKFORGE_FIELD(quantization), {kLinear, "Of the weights: "});
    field(MASKFORGE_FIELD(group),
          {kLinear, "Integer weights: the columns that share a scale; 128 by default", 0,
           kMaxDimension});
    field(MASKFORGE_FIELD(zero_points), {kLinear, "Integer weights: each group has a zero point"});
    // The grouping
    field(MASKFORGE_FIELD(experts),
          {kExperts, "Experts: how many, if they all have the masks given", 0, kMaxExperts});
    field(MASKFORGE_FIELD(gated), {kExperts, "Experts: each has two masks, G and then U"});
    // The resources
    field(MASKFORGE_FIELD(sm_limit), {kAllKinds, "The most SMs that a persistent kernel may hold"});
    field(MASKFORGE_FIELD(threads),
          {kAllKinds, "The most on a CPU; by default one for each core", 0, kMaxThreads});
  }

  int parts() const { return std::max(experts, 1) * (gated ? 2 : 1); }

  // Refuses what no kernel could do for the mask.
  void check(const Mask& mask) const;
};

class Linear final : public Operation {
 public:
  static constexpr std::string_view kName = "linear";
  static constexpr std::string_view kTransposedName = "linear_dx";
  // The slots of a Call. Strides count elements.
  //
  // kEnds is an i32 for each expert: the end of its run, which starts where the one before ended.
  // Later rows are zero. If the ends fall, or lie outside the batch, every output is NaN.
  //
  // FP8 operands have an f32 scale for each kFp8Group values of a row. The scales of one such group
  // of columns are neighbours, token by token, and the stride leads to the next group's.
  enum Buffer { kX, kW, kBias, kResidual, kY, kEnds, kXScales, kYScales };
  enum Scalar { kBatch, kXStride, kResidualStride, kYStride, kXScalesStride, kYScalesStride };
  static constexpr i64 kFp8Group = 128;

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
  const StoredMask& stored(Layout layout) const;
  const InPlace& in_place() const { return in_place_; }
  bool reads_in_place() const { return options_.live || options_.experts > 0; }
  // If so, slots() says where the values hold each of W's blocks. If not, they are in BSR order.
  bool has_slots() const { return options_.live || in_place_.transposed; }
  std::span<const i32> slots() const { return slots_; }

  std::string name() const override;
  std::string parameters() const override { return canonical_json(options_); }
  std::vector<Mask> masks() const override { return given_; }
  bool is_live() const override { return options_.live; }
  std::vector<Layout> layouts() const override;
  bool is_dense(Layout layout) const override;
  std::string weight_format(Layout layout) const override;
  void check_target(const Target& target) const override;
  std::vector<Operand> operands() const override;
  bool check_call(Call& call, const OperandChecks& check) const override;
  TestCase test_case(i64 batch) const override;
  double flop(i64 batch) const override;
  double bytes(i64 batch) const override;

 private:
  std::vector<Mask> given_;
  Mask mask_;
  Shape shape_;
  LinearParameters options_;
  InPlace in_place_;
  std::vector<i32> slots_;
  // Worked out when first asked for: a request that hits needs little of it.
  mutable std::mutex mutex_;
  mutable std::vector<Layout> layouts_;
  mutable std::map<Layout, StoredMask> stored_;
};

}  // namespace maskforge
