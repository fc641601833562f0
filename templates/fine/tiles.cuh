// How the kernels for 2:4 and for bitmaps find their tiles, and make them into A operands.
#pragma once

#include "templates/fine/fine_config.cuh"
#include "templates/linear/reduction.cuh"
#include "templates/ptx/sparse.cuh"

namespace kernels {

template <class T>
INLINE T& shared_at(u32 offset) {
  return *reinterpret_cast<T*>(shared_memory + offset);
}

// Below, `C` is a FineConfig. NVRTC 12.0 cannot call its members at run time, but a copy's.
template <auto C>
INLINE int panel_offset(int stage) {
  constexpr auto kConfig = C;
  return kConfig.panel_offset(stage);
}

template <auto C>
INLINE int tile_offset(int stage, int slab) {
  constexpr auto kConfig = C;
  return kConfig.tile_offset(stage, slab);
}

template <auto C>
struct Step {
  u32 col;              // of X
  u32 starts[C.slabs];  // both in units; a slab without a tile has the size 0
  u32 sizes[C.slabs];

  INLINE bool has(int slab) const { return !C.gaps || sizes[slab] > 0; }
  INLINE u32 bytes(int slab) const { return C.bitmap ? sizes[slab] * kTileUnit : kTwoOfFourBytes; }
  INLINE const u8* tile(const LinearOperands& operands, int slab) const {
    return weights_at<u8>(operands, i64{starts[slab]} * kTileUnit);
  }
  // A bit for each slab that has a tile.
  INLINE u32 presence() const {
    u32 bits = 0;
    UNROLL
    for (int slab = 0; slab < C.slabs; ++slab) bits |= u32{has(slab)} << slab;
    return bits;
  }
};

// How many of `count` steps one takes, who takes every `Stride`-th from `first` on.
template <int Stride>
INLINE int share_of(u32 count, int first) {
  return (count + Stride - 1 - first) / Stride;
}

// Such a share of a work item's steps. A whole warp uses this, and its lanes look up 32 at a time.
template <auto C, int Stride>
class Steps {
 public:
  INLINE Steps(const LinearOperands& operands, const SplitKTables& tables, const WorkItem& item,
               int first)
      : offsets_(weights_at<u32>(operands, 0)),
        words_(tables.list + i64{item.first + first} * C.step_words()),
        count_(share_of<Stride>(item.count, first)) {}

  INLINE int count() const { return count_; }

  INLINE Step<C> at(int index) {
    if (index / kWarpSize != round_) look_up(index / kWarpSize);
    Step<C> step{from_lane(own_.col, index)};
    UNROLL
    for (int slab = 0; slab < C.slabs; ++slab) {
      step.starts[slab] = from_lane(own_.starts[slab], index);
      if (C.bitmap || C.gaps) step.sizes[slab] = from_lane(own_.sizes[slab], index);
    }
    return step;
  }

 private:
  INLINE void look_up(int round) {
    round_ = round;
    const u32* const words =
        words_ + min(round * kWarpSize + lane_id(), count_ - 1) * Stride * C.step_words();
    own_.col = __ldg(words) * kTileSide;
    UNROLL
    for (int slab = 0; slab < C.slabs; ++slab) {
      const u32 tile = __ldg(words + 1 + blockIdx.x % C.x_sharers * C.slabs + slab);
      const bool is_present = !C.gaps || tile != kNoTile;
      if constexpr (C.bitmap) {
        const u32* const offset = offsets_ + (is_present ? tile : 0);
        own_.starts[slab] = __ldg(offset);
        own_.sizes[slab] = __ldg(offset + int{is_present}) - own_.starts[slab];
      } else {
        own_.starts[slab] = tile * (kTwoOfFourBytes / kTileUnit);
        own_.sizes[slab] = is_present;
      }
    }
  }

  const u32* const offsets_;
  const u32* const words_;
  const int count_;
  int round_ = -1;
  Step<C> own_ = {};
};

// A lane's part of 16 rows of the tile that lies `tile` bytes into shared memory.
template <auto C, bool IsBitmap = C.bitmap>
struct Fragments {
  u32 values[2][4];
  u32 places;

  INLINE void load(u32 tile, int strip) {
    UNROLL
    for (int half = 0; half < 2; ++half) {
      const uint4 all = shared_at<uint4>(tile + ((2 * strip + half) * kWarpSize + lane_id()) * 16);
      values[half][0] = all.x;
      values[half][1] = all.y;
      values[half][2] = all.z;
      values[half][3] = all.w;
    }
    places = shared_at<u32>(tile + kPlacesOffset + (strip * kWarpSize + lane_id()) * 4);
  }
};

// Loads from shared memory are the limit, so a pair takes at most one, of a whole word. One
// permutation then makes the pair from that word and the value that is left over.
template <auto C>
struct Fragments<C, true> {
  u32 values[4][4];

  INLINE void load(u32 tile, int strip) {
    const int index = strip * kWarpSize + lane_id();
    const u32 bits = shared_at<u32>(tile + 4 * index);
    const u32 start = shared_at<u16>(tile + kStartsOffset + 2 * index);
    const u32 stride = start % 2 != 0 ? 4 : 128;
    u32 next = shared_address(shared_memory) + tile + (start & ~1U);
    // These two have a pair's answer in its higher bit.
    const u32 opens = bits & ~(bits << 2);
    const u32 has_word = opens | (~(bits ^ bits << 2) & bits << 1);
    u32 words[16];
    UNROLL
    for (int pair = 0; pair < 16; ++pair) {
      // Such words keep their registers throughout the kernel, which only few tokens leave free.
      words[pair] = C.tokens <= 64 ? any_word() : 0;
      if ((has_word & 2U << 2 * pair) == 0) continue;
      words[pair] = load_shared(next);
      next += stride;
    }

    // A nibble for each even pair, and for each odd one: its two bits above the one before them.
    const u32 cases[2] = {bits << 1 & 0x77777777, bits >> 1 & 0x77777777};
    // Those pick from two tables, which name the bytes of the pair's first and second value: none
    // (0x44), the word's low or high half (0x10, 0x32), or the one left over (0x76).
    u32 left_over = 0;  // in the high half, so the low one provides zeros
    UNROLL
    for (int pair = 0; pair < 16; ++pair) {
      const u32 four = cases[pair % 2] >> pair / 8 * 16;
      const u32 places =
          pick_bytes(pick_bytes(0x44107644, 0x10444432, four),
                     pick_bytes(0x76324444, 0x32324444, four), 0x40 + pair / 2 % 4 * 0x11);
      values[pair / 4][pair % 4] = pick_bytes(words[pair], left_over, places);
      if ((opens & 2U << 2 * pair) != 0) left_over = words[pair] << 16;
    }
  }
};

// The slice of the reduction to which a slab's accumulators go, and their first row there.
template <auto C>
INLINE int staged_slice(int slab, int slice) {
  return slab / C.side_slabs() * C.slices + slice;
}

template <auto C>
INLINE int first_row(int slab) {
  return slab % C.side_slabs() * kTileSide;
}

// One work item has both sides of a gate.
template <auto C>
INLINE Task find_fine_task(const LinearOperands& operands) {
  const Task task = find_task<C>(operands);
  return {task.token, task.item / C.epilogue.sides()};
}

}  // namespace kernels
