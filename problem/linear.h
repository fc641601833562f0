// Y[batch, N] = activation(X[batch, K] W^T + bias) + residual, with W[N, K] block-sparse.
#pragma once

#include <map>
#include <mutex>

#include "problem/operation.h"

namespace maskforge {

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

  static LinearParameters parse(std::string_view json);
  std::string to_json() const;
  // Refuses what no kernel could do for the mask.
  void check(const Mask& mask) const;
};

class Linear final : public Operation {
 public:
  static constexpr std::string_view kName = "linear";
  static constexpr std::string_view kTransposedName = "linear_dx";
  // The slots of a Call. Strides count elements.
  enum Buffer { kX, kW, kBias, kResidual, kY };
  enum Scalar { kBatch, kXStride, kResidualStride, kYStride };

  // How a live operation finds its weights in the caller's BSR values.
  struct InPlace {
    i64 capacity = 0;         // in blocks
    bool transposed = false;  // they hold W^T, and `mask` is theirs
  };

  Linear(const Mask& mask, const LinearParameters& options);
  Linear(const Mask& mask, const LinearParameters& options, InPlace values);

  const Mask& mask() const { return mask_; }  // of W
  const LinearParameters& options() const { return options_; }
  const StoredMask& stored(Layout layout) const;
  const InPlace& in_place() const { return in_place_; }
  // Where the values hold each of W's blocks, if they are transposed.
  std::span<const i32> block_index() const { return block_index_; }

  std::string name() const override;
  std::string parameters() const override { return options_.to_json(); }
  std::vector<Mask> masks() const override { return {given_}; }
  bool is_live() const override { return options_.live; }
  std::vector<Layout> layouts() const override;
  TestCase test_case(i64 batch) const override;
  double flop(i64 batch) const override;
  double bytes(i64 batch) const override;

 private:
  Mask given_;
  Mask mask_;
  LinearParameters options_;
  InPlace in_place_;
  std::vector<i32> block_index_;
  // Worked out when first asked for: a request that hits needs little of it.
  mutable std::mutex mutex_;
  mutable std::vector<Layout> layouts_;
  mutable std::map<Layout, StoredMask> stored_;
};

}  // namespace maskforge
