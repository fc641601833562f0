// X and W as the kernels read them that address global memory themselves.
#pragma once

#include "simulator/window.h"

namespace maskforge::test {

// One row of W as (column, value).
using Terms = std::vector<std::pair<i64, double>>;

class Factors {
 public:
  explicit Factors(const SimulatedKernel& kernel);

  // `length` values of a block's row, from column `inner` of the block on, which is `col` of X.
  void add_run(i64 col, i64 block, i64 row, i64 inner, i64 length, Terms& terms) const;
  double dot(i64 token, const Terms& terms) const;

 private:
  double weight(i64 block, i64 row, i64 col) const;
  double dequantized(i64 block, i64 row, i64 col) const;

  const SimulatedKernel& kernel_;
  SimulatedWindow window_;
  const std::uint8_t* w_;
  Shape block_;
  bool has_slots_;
  bool transposed_;
  Quantization kind_;
  i64 strip_rows_;
  i64 group_;
  const std::uint8_t* scales_ = nullptr;
  const std::uint8_t* zero_points_ = nullptr;
};

}  // namespace maskforge::test
