// A tile of W in shared memory, as TMA brings it from the values and wgmma reads it. The values may
// hold W^T, in which case the tile lies there transposed too.
#pragma once

#include "templates/ptx/tma.cuh"
#include "templates/ptx/wgmma.cuh"

namespace kernels {

template <TileShape T>
struct WeightTile {
  // Calls copy(to, col) for each box, given those of the first.
  template <class Copy>
  static INLINE void for_each_box(u32 to, int col, Copy copy) {
    UNROLL
    for (int done = 0; done < T.value_cols(); done += T.box_cols())
      copy(to + done * T.value_rows() * T.value_bytes, col + done);
  }

  // Of the rows from `row` on, which in a transposed tile must be a multiple of 64.
  static INLINE u32 address16(u32 tile, int row) {
    const u32 first = descriptor_address(tile + row * T.cols * T.value_bytes);
    return T.value_cols() > T.box_cols() ? with_halves(first, T.value_rows() * kRowBytes / 16)
                                         : first;
  }

  // Of the `k`-th 32 bytes of its rows.
  static INLINE u64 descriptor(u32 address16, int k) {
    return tile_descriptor<kRowBytes>(address16 + k * kDepthStep16<kRowBytes, T.transposed>);
  }

  static constexpr int kRowBytes = T.box_cols() * T.value_bytes;
};

}  // namespace kernels
