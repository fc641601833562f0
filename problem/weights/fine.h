// Sparsity within blocks: the layouts that leave out single zeros, and the promises behind them.
//
// Both layouts hold tiles of 64 x 64 values of 16 bits, as four strips of 16 rows. A strip's values
// come in the order in which the lanes of a warp hand them to the tensor cores. With g = lane / 4
// and t = lane % 4, a lane has 16 pairs of a dense strip: pair r lies in row g + 8 (r % 2), and
// starts at column 8 (r / 2) + 2t.
#pragma once

#include "problem/mask/mask_ops.h"
#include "problem/ops/layer_spec.h"
#include "problem/ops/linear.h"

namespace maskforge {

constexpr i64 kFineSide = 64;

// In any type. The sign is the last bit.
template <class Bits>
bool is_nonzero(Bits bits) {
  return static_cast<Bits>(bits << 1) != 0;
}

// For each strip, each half of its columns, and each lane: four words. Word i has the two values of
// row g + 8 (i % 2) among the half's columns from 16 (i / 2) + 4t on. Then a word for each strip
// and lane, with two bits for the place of each value in the columns from 16t on: of row g, and
// from bit 16 of row g + 8.
struct TwoOfFourTile {
  static constexpr i64 kPlaces = 4096;
  static constexpr i64 kBytes = kPlaces + 512;
};

// The weights start with a word for each tile, and one more: its offset, in units of 16 bytes.
//
// Each lane of each strip has a run of words, in the order in which its pairs need them. A full
// pair has one to itself. Of the pairs with a single value, every other one has a word, with its
// own value in the high half and that of the next such pair in the low half.
//
// A tile starts with a word of bits for each strip and lane. Bit 2r + 1 says whether a value is
// left over after pair r. If that has changed, bit 2r says whether the pair's single value is its
// second, and otherwise whether the pair is full. Then 16 bits for each strip and lane give its
// run's offset in the tile.
//
// A run's words lie 128 bytes apart, and a strip's runs in different banks of shared memory. Where
// that would leave too many gaps, they are neighbours instead, and the offsets have 1 added.
struct BitmapTile {
  static constexpr i64 kStarts = 512;
  static constexpr i64 kValues = kStarts + 256;
  static constexpr i64 kUnit = 16;
};

// The one that the promises or a very fine mask allow, if it saves enough.
std::optional<Layout> fine_layout(const Linear& operation);

// A target that skips no zeros has the same winners with a promise and without.
LayerSpec as_tuned_on(const Target& target, LayerSpec spec);

// Enough for any values that keep the promises.
i64 fine_bytes(const Linear& operation, Layout layout);

// The most that the promises allow within the parts' blocks.
i64 max_nonzeros(const ZeroPattern& promise, std::span<const Mask> parts);

// From BSR values of 64 x 64 blocks, of which at most so many are not zero.
Bytes pack_fine(ByteView tiles, Layout layout, i64 nonzeros);

// Refuses values that break a promise, and says where.
void check_zeros(const ZeroPattern& promise, std::span<const Mask> parts,
                 std::span<const HostValues> values);

// The promise that is worth making for parts with these non-zeros, if any. Shares are rounded up,
// so that a model's layers get the same kernels. python/maskforge/torch/_blocks.py must agree with
// this and the next, or its layers miss what the command has tuned.
ZeroPattern zero_pattern_of(const PatternView& nonzeros, std::span<const Mask> parts);

// Whether the non-zeros lie one by one and are many, so that tiles suit them better than a mask.
bool is_scattered(const PatternView& nonzeros);

// Zeroes some of a test's BSR values, so that they keep the promises.
void keep_promises(const Linear& operation, Bytes& values);

}  // namespace maskforge
