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

  static LinearParameters parse(std::string_view json);
};

class Linear final : public Operation {
 public:
  static constexpr std::string_view kName = "linear";
  // The slots of a Call. Strides count elements.
  enum Buffer { kX, kW, kBias, kResidual, kY };
  enum Scalar { kBatch, kXStride, kResidualStride, kYStride };

  Linear(Mask mask, const LinearParameters& options);

  const Mask& mask() const { return mask_; }
  const LinearParameters& options() const { return options_; }
  const StoredMask& stored(Layout layout) const;

  std::string name() const override { return std::string(kName); }
  std::string parameters() const override;
  std::vector<Mask> masks() const override { return {mask_}; }
  std::vector<Layout> layouts() const override;
  TestCase test_case(i64 batch) const override;
  double flop(i64 batch) const override;
  double bytes(i64 batch) const override;

 private:
  Mask mask_;
  LinearParameters options_;
  // Worked out when first asked for: a request that hits needs little of it.
  mutable std::mutex mutex_;
  mutable std::vector<Layout> layouts_;
  mutable std::map<Layout, StoredMask> stored_;
};

}  // namespace maskforge
