// How a lane of the stream kernel holds its part of W: one row among every eight of the CTA's, and
// of those rows one chunk for each step of a span.
#pragma once

#include "templates/codes.cuh"
#include "templates/factor.cuh"
#include "templates/ptx/global.cuh"
#include "templates/stream_config.cuh"

namespace kernels {

// A chunk of the block `block + later`. The second is a constant, and so costs no instruction.
struct ChunkPlace {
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

  INLINE void load(Span& to, const ChunkPlace& at, bool present) const {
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
template <StreamConfig C, bool InShared = false>
class LaneCodes {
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
  };

  INLINE LaneCodes(const LinearOperands& operands, u32 row)
      : codes_(settle(Layout::codes(operands, row))),
        scales_(settle(Layout::scales(operands, row))),
        zero_points_(settle(Layout::zero_points(operands, row))) {}

  // Places then count from this one. Only the first move may be to a chunk other than 0.
  INLINE void move_to(u32 block, u32 chunk) {
    const i64 group = Layout::template of_run<Layout::kGroups>(block, Layout::group_of(chunk));
    codes_ = settle(codes_ +
                    Layout::template of_run<Layout::kChunks>(block, chunk) * Layout::kChunkBytes);
    scales_ = settle(scales_ + group);
    zero_points_ = settle(zero_points_ + group);
  }

  INLINE void load(Span& to, const ChunkPlace& at, bool present) const {
    LaneCodes there = *this;
    there.move_to(at.block, at.chunk);
    there.load(to, at.later, present);
  }

  // From so many blocks further on.
  INLINE void load(Span& to, i64 later, bool present) const {
    const auto row_of = [&](int strip) {
      return later * C.block_rows + strip * Layout::kStripRows;
    };
    UNROLL
    for (int strip = 0; strip < kStrips; ++strip) {
      read(to.scales[strip], scales_ + row_of(strip) * Layout::kGroups, present);
      if constexpr (C.format.zero_points)
        read(to.zero_points[strip], zero_points_ + row_of(strip) * Layout::kGroups, present);
    }
    UNROLL
    for (int i = 0; i < C.span * kStrips; ++i) {
      const int step = i / kStrips;
      const i64 chunks =
          row_of(i % kStrips) * Layout::kChunks + step * kSliceChunks * Layout::kStripRows;
      read(to.codes[step][i % kStrips], codes_ + chunks * Layout::kChunkBytes, present);
    }
  }

 private:
  template <class T>
  static INLINE const T* settle(const T* address) {
    return InShared ? address : settled(address);
  }

  // All in shared memory must be present.
  template <int Bytes>
  static INLINE void read(Words<Bytes>& to, const void* from, bool present) {
    if constexpr (InShared) {
      const auto words = *static_cast<const Vector<u32, Bytes / 4>*>(from);
      UNROLL
      for (int i = 0; i < Bytes / 4; ++i) to.at[i] = words.at[i];
    } else {
      load_words(to, from, present);
    }
  }

  const u8* codes_;
  const u16* scales_;
  const u8* zero_points_;
};

template <StreamConfig C>
class LaneWeights<C, true> : public LaneCodes<C> {
 public:
  INLINE LaneWeights(const LinearOperands& operands, u32 row) : LaneCodes<C>(operands, row) {}
};

}  // namespace kernels
