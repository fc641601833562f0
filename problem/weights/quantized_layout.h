// Where a quantized layer's packed weights are. Each array starts at a multiple of 256 bytes.
//
// FP8: the BSR values as bytes, and then an f32 scale for each block.
//
// Integers: unsigned codes, then scales in the layer's type, then zero points as bytes, if there
// are any. A weight is (code - zero point) * scale, rounded to the layer's type; the zero point is
// otherwise half of the codes' range. Blocks have sides that are multiples of 8, and are cut into
// strips of rows, and these into chunks of 8 columns. Within a chunk, the rows i, i + 8, i + 16 and
// i + 24 are neighbours, so one load brings all that a lane of mma.sync needs.
// INT4 without zero points ends with a byte that is 1 if all scales are moderate, and else 0.
#pragma once

#include <cmath>
#include <numeric>

#include "base/basics.h"
#include "maskforge/mask.h"

namespace maskforge {

class QuantizedLayout {
 public:
  // `group` is the layer's, a multiple of 8.
  QuantizedLayout(const Mask& stored, Quantization kind, i64 group, bool zero_points)
      : block_(stored.block()),
        blocks_(stored.blocks()),
        kind_(kind),
        group_(std::gcd(group, block_.cols)),
        zero_points_(zero_points) {}

  i64 strip_rows() const { return std::gcd(block_.rows, i64{32}); }
  i64 group() const { return group_; }  // the columns for which a scale is stored

  // Of an integer's code, counted in codes. Two 4-bit ones share a byte, the first in its low half.
  // Those of a chunk's row come in the order 0 2 4 6 1 3 5 7, so that a mask of a word's two halves
  // picks a pair of neighbours.
  i64 code_index(i64 block, i64 row, i64 col) const {
    const i64 within = kind_ == Quantization::int4 ? col % 2 * 4 + col % 8 / 2 : col % 8;
    return 8 * index(block, row, col / 8, block_.cols / 8) + within;
  }
  // Of its scale and its zero point.
  i64 scale_index(i64 block, i64 row, i64 col) const {
    return index(block, row, col / group_, block_.cols / group_);
  }

  i64 scales_offset() const {
    return round_up(kind_ == Quantization::int4 ? values() / 2 : values(), kAlignment);
  }
  i64 zero_points_offset(i64 scale_bytes) const {
    return scales_offset() + round_up(scales() * scale_bytes, kAlignment);
  }
  i64 moderate_offset(i64 scale_bytes) const {
    return zero_points_offset(scale_bytes) + (zero_points_ ? round_up(scales(), kAlignment) : 0);
  }
  i64 bytes(i64 scale_bytes) const {
    return moderate_offset(scale_bytes) + (tells_if_moderate() ? kAlignment : 0);
  }

  bool tells_if_moderate() const {
    return kind_ == Quantization::int4 && !zero_points_ && blocks_ > 0;
  }
  // Whether kernels::unpack_shrunk() is exact for it, once it is rounded to bf16.
  static bool is_moderate(float scale) {
    return scale == 0 || (std::abs(scale) >= 0x1p-118F && std::abs(scale) <= 7.96875F);
  }

 private:
  static constexpr i64 kAlignment = 256;

  i64 values() const { return blocks_ * block_.rows * block_.cols; }
  i64 scales() const { return kind_ == Quantization::fp8 ? blocks_ : values() / group_; }

  i64 index(i64 block, i64 row, i64 run, i64 runs) const {
    const i64 strip = (block * block_.rows + row) / strip_rows();
    return (strip * runs + run) * strip_rows() + row % 8 * (strip_rows() / 8) +
           row % strip_rows() / 8;
  }

  Shape block_;
  i64 blocks_;
  Quantization kind_;
  i64 group_;
  bool zero_points_;
};

}  // namespace maskforge
