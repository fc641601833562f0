// Tiles from global into swizzled shared memory, on sm_80 and later.
#pragma once

#include "templates/common/window.cuh"
#include "templates/ptx/shared.cuh"

namespace kernels {

// `Size` elements of the tile at `offset`.
template <int Cols, int Size, class Value>
INLINE void copy_or_clear(u32 offset, int row, int col, const Value* from, bool present) {
  constexpr int kValueBytes = sizeof(Value);
  constexpr int kRowBytes = Cols * kValueBytes;
  const u32 to = offset + swizzle<kRowBytes>(row * kRowBytes + col * kValueBytes);
  if constexpr (Size * kValueBytes == 2) {
    *reinterpret_cast<u16*>(shared_memory + to) = present ? *from : 0;
  } else {
    copy_async<Size * kValueBytes>(shared_address(shared_memory) + to, from, present);
  }
}

// `Threads` threads, of which this is number `thread`, copy `Size` elements at a time to `offset`.
// What lies past `rows` or `cols` becomes zero.
template <int Rows, int Cols, int Size, int Threads, class Value>
INLINE void copy_tile(int thread, u32 offset, const Value* from, i64 stride, int rows, int cols) {
  constexpr int kPerRow = Cols / Size;
  constexpr int kRowsAtOnce = const_min(Rows, const_max(1, Threads / kPerRow));
  static_assert(Threads >= kPerRow, "a row of a tile needs more threads");
  if (thread >= kRowsAtOnce * kPerRow) return;
  const int col = thread % kPerRow * Size;
  int row = thread / kPerRow;
  from += row * stride + col;
#pragma unroll 8
  for (int i = 0; i < Rows / kRowsAtOnce; ++i, row += kRowsAtOnce, from += kRowsAtOnce * stride) {
    const bool present = row < rows && col < cols;
    copy_or_clear<Cols, Size>(offset, row, col, from, present);
  }
}

// The same for a convolution's X: `rows` tokens from `token` on, and W's columns from `first_col`
// on, which lie in one tap.
template <ConvWindow W, int Rows, int Cols, int Size, int Threads, class Value>
INLINE void gather_tile(int thread, u32 offset, const Value* source, i64 stride,
                        const Images& images, u32 token, int rows, u32 first_col) {
  constexpr int kPerRow = Cols / Size;
  constexpr int kRowsAtOnce = const_min(Rows, const_max(1, Threads / kPerRow));
  static_assert(Threads >= kPerRow, "a row of a tile needs more threads");
  if (thread >= kRowsAtOnce * kPerRow) return;
  const int col = thread % kPerRow * Size;
  const Tap tap = tap_of<W>(first_col);
  const bool is_channel = W.channels == W.pitch || tap.channel + col < W.channels;
  source += tap.channel + col;
  int row = thread / kPerRow;
#pragma unroll 4
  for (int i = 0; i < Rows / kRowsAtOnce; ++i, row += kRowsAtOnce) {
    const SourcePixel pixel = pixel_under<W>(images, corner_of<W>(images, token + row), tap);
    const bool present = row < rows && is_channel && pixel.exists;
    const Value* const from = source + (present ? pixel.index : 0) * stride;
    copy_or_clear<Cols, Size>(offset, row, col, from, present);
  }
}

}  // namespace kernels
