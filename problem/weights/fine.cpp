// Finds and checks the promises. fine_packing.cpp makes the tiles.

#include "problem/weights/fine.h"

#include <cstring>

#include "problem/reference/reference.h"
#include "problem/target.h"
#include "problem/weights/quantized.h"

namespace maskforge {
namespace {

using u16 = std::uint16_t;

// Fuller bitmaps save too little to pay for their unpacking.
constexpr int kMaxPercent = 70;

i64 elements_of(const Mask& mask) {
  return is_ragged(mask.shape(), mask.block()) ? cover_of(mask, mask.block()).elements
                                               : stored_values(mask);
}

// Counts the non-zeros of each four neighbours, as a row's come by in order.
class GroupCounter {
 public:
  int add(i64 col, bool is_present = true) {
    if (std::exchange(group_, col / 4) != col / 4) count_ = 0;
    return count_ += is_present ? 1 : 0;
  }

 private:
  i64 group_ = -1;
  int count_ = 0;
};

bool is_two_of_four(const PatternView& pattern) {
  for (i64 row = 0; row + 1 < std::ssize(pattern.row_start); ++row) {
    GroupCounter counter;
    for (const i64 block_col : pattern.row(row)) {
      const i64 end = std::min(pattern.shape.cols, (block_col + 1) * pattern.block.cols);
      for (i64 col = block_col * pattern.block.cols; col < end; ++col) {
        if (counter.add(col) > 2) return false;
      }
    }
  }
  return true;
}

struct RowCensus {
  i64 nonzeros = 0;
  i64 crowded_col = -1;  // the first that is one too many for 2:4
};

template <class Bits>
RowCensus census_of(const Mask& mask, const HostValues& values, i64 row) {
  RowCensus census;
  GroupCounter counter;
  visit_runs(mask, values.dense, row, [&](i64 /*block*/, i64 col, i64 width, i64 first) {
    for (i64 i = 0; i < width; ++i) {
      Bits bits = 0;
      std::memcpy(&bits, static_cast<const char*>(values.data) + (first + i) * sizeof bits,
                  sizeof bits);
      census.nonzeros += is_nonzero(bits) ? 1 : 0;
      if (counter.add(col + i, is_nonzero(bits)) > 2 && census.crowded_col < 0)
        census.crowded_col = col + i;
    }
  });
  return census;
}

std::vector<RowCensus> census_of(const Mask& mask, const HostValues& values) {
  std::vector<RowCensus> rows(mask.shape().rows);
  const int size = size_of(values.dtype);
  share_out(std::ssize(rows), stored_values(mask), [&](i64 begin, i64 end) {
    for (i64 row = begin; row < end; ++row) {
      rows[row] = size == 2   ? census_of<u16>(mask, values, row)
                  : size == 4 ? census_of<u32>(mask, values, row)
                              : census_of<u64>(mask, values, row);
    }
  });
  return rows;
}

}  // namespace

i64 max_nonzeros(const ZeroPattern& promise, std::span<const Mask> parts) {
  i64 elements = 0;
  for (const Mask& part : parts) elements += elements_of(part);
  return promise.nonzero_percent > 0 ? elements * promise.nonzero_percent / 100 : elements;
}

std::optional<Layout> fine_layout(const Linear& operation) {
  // Smaller matrices wait for their launch and not for memory, and larger blocks have kernels that
  // skip them.
  constexpr i64 kMinElements = i64{1} << 21;
  constexpr i64 kMaxBlockElements = 16;
  const LinearParameters& options = operation.options();
  const Mask& mask = operation.mask();
  const bool is_very_fine = mask.block().rows * mask.block().cols <= kMaxBlockElements &&
                            operation.shape().rows * operation.shape().cols >= kMinElements;
  if (size_of(options.dtype) != 2 || !(options.promises_zeros() || is_very_fine)) return {};
  const i64 nonzeros = max_nonzeros(options, operation.masks());
  const i64 tile_elements = cover_of(mask, {kFineSide, kFineSide}).blocks * kFineSide * kFineSide;
  // Past this, the tiles are mostly bits or padding.
  if (nonzeros == 0 || tile_elements > 64 * stored_values(mask)) return {};
  if (options.two_of_four || (is_very_fine && is_two_of_four(mask))) return Layout::two_of_four;
  if (100 * nonzeros <= kMaxPercent * tile_elements) return Layout::bitmap;
  return {};
}

LayerSpec as_tuned_on(const Target& target, LayerSpec spec) {
  const bool may_promise =
      spec.op == LayerKind::gated || (spec.op == LayerKind::linear && !spec.linear.live);
  if (may_promise && (target.is_cpu() || !target.has(Feature::mma)))
    static_cast<ZeroPattern&>(spec.linear) = {};
  return spec;
}

void check_zeros(const ZeroPattern& promise, std::span<const Mask> parts,
                 std::span<const HostValues> values) {
  if (!promise.promises_zeros()) return;
  i64 nonzeros = 0;
  for (std::size_t part = 0; part < parts.size(); ++part) {
    i64 row = 0;
    for (const RowCensus& census : census_of(parts[part], values[part])) {
      if (promise.two_of_four && census.crowded_col >= 0) {
        const i64 first = census.crowded_col / 4 * 4;
        refuse(
            "pack: the values are not 2:4: row {}{} has more than two non-zeros in the columns {} "
            "to {}; prune them, or request the layer without two_of_four",
            row, parts.size() == 1 ? "" : (part == 0 ? " of G" : " of U"), first, first + 3);
      }
      nonzeros += census.nonzeros;
      ++row;
    }
  }
  if (nonzeros <= max_nonzeros(promise, parts)) return;
  refuse("pack: {} values are not zero, but nonzero_percent = {} allows {}; raise it to {}",
         nonzeros, promise.nonzero_percent, max_nonzeros(promise, parts),
         ceil_div(100 * nonzeros, max_nonzeros({}, parts)));
}

ZeroPattern zero_pattern_of(const PatternView& nonzeros, std::span<const Mask> parts) {
  constexpr i64 kStep = 5;
  const Shape block = parts.front().block();
  if (nonzeros.columns.empty() || block.rows % 16 != 0 || block.cols % 16 != 0) return {};
  if (is_two_of_four(nonzeros)) return {.two_of_four = true};
  const i64 percent =
      round_up(ceil_div(100 * std::ssize(nonzeros.columns), max_nonzeros({}, parts)), kStep);
  return {.nonzero_percent = percent <= kMaxPercent ? static_cast<int>(percent) : 0};
}

// Pairs of neighbours would cover blocks with little to spare.
bool is_scattered(const PatternView& nonzeros) {
  const auto [rows, cols] = nonzeros.shape;
  const i64 count = std::ssize(nonzeros.columns);
  return std::min(rows, cols) >= kFineSide && 4 * count >= rows * cols &&
         8 * cover_of(nonzeros, {1, 2}).blocks > 5 * count &&
         20 * cover_of(nonzeros, {2, 1}).blocks > 11 * count;
}

void keep_promises(const Linear& operation, Bytes& values) {
  const LinearParameters& options = operation.options();
  if (!options.promises_zeros()) return;
  // Each pair of places, and some groups with fewer.
  constexpr std::array<u32, 16> kKept{3, 5, 6, 9, 10, 12, 3, 5, 6, 9, 10, 12, 0, 1, 4, 8};
  const Mask& mask = operation.mask();
  const int size = size_of(options.dtype);
  const int percent = options.nonzero_percent > 0 ? options.nonzero_percent : 100;
  i64 left = max_nonzeros(options, operation.masks());
  Random random(2);
  for (i64 row = 0; row < mask.shape().rows; ++row) {
    const u64 seed = random.next();
    visit_runs(mask, false, row, [&](i64 /*block*/, i64 col, i64 width, i64 first) {
      for (i64 i = 0; i < width; ++i) {
        const bool has_place =
            !options.two_of_four ||
            (kKept.at(Random(seed + (col + i) / 4).next() % kKept.size()) >> (col + i) % 4 & 1) !=
                0;
        const bool stays = has_place && random.below(100) < percent && left > 0;
        left -= stays ? 1 : 0;
        if (!stays) std::fill_n(&values[(first + i) * size], size, 0);
      }
    });
  }
}

}  // namespace maskforge
