// How a lane of the stream kernel holds its part of W: one row among every eight of the CTA's, and
// of those rows one chunk for each step of a span.
#pragma once

#include "templates/linear/quantized.cuh"
#include "templates/linear/stream_config.cuh"
#include "templates/ptx/global.cuh"

namespace kernels {

// A chunk of the block `block + later`. The second is a constant, and so costs no instruction.
struct ChunkAddress {
  u32 block;
  i64 later;
  u32 chunk;
};

template <StreamConfig C, bool IsInteger = C.format.is_integer()>
class LaneWeights {
 public:
  struct Span {
    uint4 rows[C.span][C.tile_rows / 8];
    Words<4> scale;  // of an FP8 block

    INLINE uint4 chunk(int step, int n) const { return rows[step][n]; }
  };

  // `row` is the lane's first within its block.
  INLINE LaneWeights(const LinearOperands& operands, u32 row)
      : values_(settled(static_cast<const Value*>(operands.w) + i64{row} * C.block_cols)),
        scales_(block_scales(operands)) {}

  INLINE void load(Span& to, const ChunkAddress& at, bool present) const {
    constexpr i64 kBlock = i64{C.block_rows} * C.block_cols;
    const Value* const from =
        settled(values_ + at.block * kBlock + at.chunk * C.chunk_cols()) + at.later * kBlock;
    UNROLL
    for (int step = 0; step < C.span; ++step) {
      UNROLL
      for (int n = 0; n < C.tile_rows / 8; ++n) {
        to.rows[step][n] =
            load_once(from + i64{n} * 8 * C.block_cols + step * C.step_cols(), present);
      }
    }
    if constexpr (C.is_fp8()) load_words(to.scale, scales_ + at.block + at.later, present);
  }

 private:
  using Value = typename Factor<C>::Stored;

  const Value* const values_;
  const float* const scales_;
};

// A lane's rows of a strip are neighbours in the codes, the scales and the zero points. What is not
// present has the scale 0.
template <StreamConfig C>
class LaneWeights<C, true> {
  using Layout = CodeLayout<C>;
  static constexpr int kStrips = C.tile_rows / Layout::kStripRows;
  static constexpr int kLines = Layout::kStripRows / 8;

 public:
  struct Span {
    Words<kLines * Layout::kChunkBytes> codes[C.span][kStrips];
    Words<kLines * 2> scales[kStrips];
    Words<kLines> zero_points[kStrips];

    INLINE uint4 chunk(int step, int n) const {
      const int strip = n / kLines;
      const int line = n % kLines;
      const u32 zero = C.format.zero_points
                           ? __byte_perm(zero_points[strip].at[0], 0, 0x4040 + line * 0x101)
                           : 0;
      return unpack<C.element, C.format>(
          codes[step][strip].at + line * Layout::kChunkBytes / 4,
          __byte_perm(scales[strip].at[line / 2], 0, line % 2 == 0 ? 0x1010 : 0x3232), zero);
    }

    INLINE uint4 shrunk_chunk(int step, int n) const {
      const int line = n % kLines;
      return unpack_shrunk(codes[step][n / kLines].at[line], scales[n / kLines].at[line / 2],
                           line % 2);
    }
  };

  INLINE LaneWeights(const LinearOperands& operands, u32 row)
      : codes_(settled(Layout::codes(operands, row))),
        scales_(settled(Layout::scales(operands, row))),
        zero_points_(settled(Layout::zero_points(operands, row))) {}

  INLINE void load(Span& to, const ChunkAddress& at, bool present) const {
    constexpr int kChunkStride = Layout::kStripRows * Layout::kChunkBytes;
    const u8* const codes =
        settled(codes_ + Layout::template of_run<Layout::kChunks>(at.block, at.chunk) *
                             Layout::kChunkBytes) +
        at.later * C.block_rows * Layout::kChunks * Layout::kChunkBytes;
    const i64 group =
        Layout::template of_run<Layout::kGroups>(at.block, Layout::group_of(at.chunk));
    UNROLL
    for (int strip = 0; strip < kStrips; ++strip) {
      const i64 next = (at.later * C.block_rows + strip * Layout::kStripRows) * Layout::kGroups;
      load_words(to.scales[strip], settled(scales_ + group) + next, present);
      if constexpr (C.format.zero_points)
        load_words(to.zero_points[strip], settled(zero_points_ + group) + next, present);
    }
    UNROLL
    for (int i = 0; i < C.span * kStrips; ++i) {
      const int step = i / kStrips;
      const int strip = i % kStrips;
      load_words(to.codes[step][strip],
                 codes + (i64{strip} * Layout::kChunks + step * kSliceChunks) * kChunkStride,
                 present);
    }
  }

 private:
  const u8* const codes_;
  const u16* const scales_;
  const u8* const zero_points_;
};

}  // namespace kernels
