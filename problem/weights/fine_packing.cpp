// Makes the tiles of 2:4 and of bitmaps.

#include <bit>
#include <cstring>

#include "problem/reference/reference.h"
#include "problem/weights/fine.h"

namespace maskforge {
namespace {

using u16 = std::uint16_t;
using Tile = std::array<std::array<u16, kFineSide>, kFineSide>;

constexpr int kStrips = 4;
constexpr int kLanes = 32;
constexpr int kPairs = 16;

template <class T>
void put(std::uint8_t* to, i64 offset, T value) {
  std::memcpy(to + offset, &value, sizeof value);
}

Tile tile_at(ByteView tiles, i64 index) {
  Tile tile;
  std::memcpy(&tile, &tiles[index * sizeof tile], sizeof tile);
  return tile;
}

// Returns false if some group has too many values.
bool pack_two_of_four(const Tile& tile, std::uint8_t* to) {
  for (int row = 0; row < kFineSide; ++row) {
    const int strip = row / 16;
    const int upper = row / 8 % 2;
    for (int group = 0; group < kFineSide / 4; ++group) {
      const u16* const four = &tile[row][4 * std::size_t(group)];
      u32 kept = 0;
      for (int i = 0; i < 4; ++i) kept |= (is_nonzero(four[i]) ? 1U : 0U) << i;
      // The tensor cores want two different places, so zeros fill in.
      if (kept == 0) kept = 1;
      if (std::has_single_bit(kept)) kept |= kept == 1 ? 2 : 1;
      const u32 rest = kept & (kept - 1);
      if (!std::has_single_bit(rest)) return false;
      const int first = std::countr_zero(kept);
      const int second = std::countr_zero(rest);
      const i64 lane = row % 8 * 4 + group % 4;
      put(to, 4 * (((2 * strip + group / 8) * i64{kLanes} + lane) * 4 + group / 4 % 2 * 2 + upper),
          four[first] | u32{four[second]} << 16);
      to[TwoOfFourTile::kPlaces + 4 * (strip * kLanes + row % 8 * 4 + group / 4) + 2 * upper +
         group / 2 % 2] |= (first | second << 2) << group % 2 * 4;
    }
  }
  return true;
}

// A lane's part of a strip.
struct Run {
  u32 bits = 0;
  int length = 0;
  int nonzeros = 0;
  std::array<u32, kPairs + 1> words{};  // the last is for writes that go nowhere
};
using Runs = std::array<Run, std::size_t{kStrips} * kLanes>;

// Random zeros would make any branch here a guess.
Run run_of(const Tile& tile, int strip, int lane) {
  Run run;
  u32 is_open = 0;
  int open_word = kPairs;
  for (int pair = 0; pair < kPairs; ++pair) {
    const u16* const own = &tile[strip * 16 + lane / 4 + pair % 2 * 8][pair / 2 * 8 + lane % 4 * 2];
    const u32 first = is_nonzero(own[0]) ? 1 : 0;
    const u32 second = is_nonzero(own[1]) ? 1 : 0;
    const u32 is_single = first ^ second;
    const u32 opens = is_single & ~is_open;
    const u32 single = own[second];
    run.words[run.length] = is_single != 0 ? single << 16 : own[0] | u32{own[1]} << 16;
    run.words[(is_single & is_open) != 0 ? open_word : kPairs] |= single;
    open_word = opens != 0 ? run.length : open_word;
    run.length += static_cast<int>(opens | (first & second));
    run.nonzeros += static_cast<int>(first + second);
    is_open ^= is_single;
    run.bits |= (second | is_open << 1) << 2 * pair;
  }
  return run;
}

// Of the runs' words, counted from the first value.
struct Places {
  std::array<int, std::size_t{kStrips} * kLanes> starts{};
  int stride = 1;
  int end = 0;
};

Places in_turn(const Runs& runs) {
  Places places;
  for (std::size_t i = 0; i < runs.size(); ++i)
    places.starts[i] = std::exchange(places.end, places.end + runs[i].length);
  return places;
}

// The numbers below kLanes, with the largest key first.
template <class Key>
std::array<int, kLanes> descending(Key key) {
  std::array<int, kLanes> order{};
  for (int i = 0; i < kLanes; ++i) order[i] = i - kLanes * key(i);
  std::ranges::sort(order);
  for (int& each : order) each &= kLanes - 1;
  return order;
}

// A bank gets one run of each strip: the longest goes to the emptiest. Dealing two strips again
// leaves hardly any gaps.
Places in_banks(const Runs& runs) {
  std::array<std::array<int, kLanes>, kStrips> dealt{};  // each strip's run in each bank
  std::array<int, kLanes> heights{};
  for (int turn = 0; turn < kStrips + 2; ++turn) {
    const int first = turn % kStrips * kLanes;
    std::array<int, kLanes>& own = dealt[turn % kStrips];
    for (int bank = 0; bank < kLanes && turn >= kStrips; ++bank)
      heights[bank] -= runs[own[bank]].length;
    const auto lanes = descending([&](int lane) { return runs[first + lane].length; });
    const auto banks = descending([&](int bank) { return -heights[bank]; });
    for (int i = 0; i < kLanes; ++i) {
      own[banks[i]] = first + lanes[i];
      heights[banks[i]] += runs[first + lanes[i]].length;
    }
  }
  // With the fullest first, the last line ends early.
  const auto banks = descending([&](int bank) { return heights[bank]; });
  Places places{.stride = kLanes};
  for (int i = 0; i < kLanes; ++i) {
    int next = i;
    for (const auto& strip : dealt) {
      places.starts[strip[banks[i]]] = next;
      next += kLanes * runs[strip[banks[i]]].length;
    }
    places.end = std::max(places.end, next - kLanes + 1);
  }
  return places;
}

Bytes pack_bitmap(const Tile& tile) {
  Runs runs;
  int nonzeros = 0;
  for (int i = 0; i < std::ssize(runs); ++i) {
    runs[i] = run_of(tile, i / kLanes, i % kLanes);
    nonzeros += runs[i].nonzeros;
  }
  Places places = in_banks(runs);
  if (2 * places.end > nonzeros + std::min(nonzeros, kStrips * kLanes)) places = in_turn(runs);
  Bytes packed(BitmapTile::kValues + i64{4} * places.end);
  for (i64 i = 0; i < std::ssize(runs); ++i) {
    const i64 start = BitmapTile::kValues + i64{4} * places.starts[i];
    put(packed.data(), 4 * i, runs[i].bits);
    put(packed.data(), BitmapTile::kStarts + 2 * i,
        static_cast<u16>(start + (places.stride == 1 ? 1 : 0)));
    for (i64 word = 0; word < runs[i].length; ++word)
      put(packed.data(), start + 4 * word * places.stride, runs[i].words[word]);
  }
  return packed;
}

i64 first_bitmap_offset(i64 tiles) { return round_up(4 * (tiles + 1), 128); }

i64 packed_bytes(Layout layout, i64 tiles, i64 nonzeros) {
  if (layout == Layout::two_of_four) return tiles * TwoOfFourTile::kBytes;
  // Each run may end in half a word. Gaps in the banks get only what those leave.
  const i64 halves = std::min(nonzeros, tiles * kStrips * kLanes);
  return first_bitmap_offset(tiles) + tiles * (BitmapTile::kValues + BitmapTile::kUnit) +
         round_up(2 * (nonzeros + halves), BitmapTile::kUnit);
}

}  // namespace

i64 fine_bytes(const Linear& operation, Layout layout) {
  return packed_bytes(layout, operation.stored(layout).mask.blocks(),
                      max_nonzeros(operation.options(), operation.masks()));
}

Bytes pack_fine(ByteView tiles, Layout layout, i64 nonzeros) {
  const i64 count = std::ssize(tiles) / i64{sizeof(Tile)};
  const i64 bytes = packed_bytes(layout, count, nonzeros);
  Bytes packed(bytes);
  if (layout == Layout::two_of_four) {
    Bytes fits(count);
    share_out(count, std::ssize(tiles), [&](i64 begin, i64 end) {
      for (i64 i = begin; i < end; ++i)
        fits[i] = pack_two_of_four(tile_at(tiles, i), &packed[i * TwoOfFourTile::kBytes]) ? 1 : 0;
    });
    if (std::ranges::count(fits, 0) > 0) fail("the values are not 2:4");
    return packed;
  }
  std::vector<Bytes> bitmaps(count);
  share_out(count, std::ssize(tiles), [&](i64 begin, i64 end) {
    for (i64 i = begin; i < end; ++i) bitmaps[i] = pack_bitmap(tile_at(tiles, i));
  });
  i64 offset = first_bitmap_offset(count);
  for (i64 i = 0; i <= count; ++i) {
    const ByteView own = i < count ? ByteView(bitmaps[i]) : ByteView();
    if (offset + std::ssize(own) > bytes || offset / BitmapTile::kUnit >> 32 != 0)
      fail("the bitmap of tile {} does not fit", i);
    put(packed.data(), 4 * i, static_cast<u32>(offset / BitmapTile::kUnit));
    std::ranges::copy(own, packed.begin() + offset);
    offset += round_up(std::ssize(own), BitmapTile::kUnit);
  }
  return packed;
}

}  // namespace maskforge
