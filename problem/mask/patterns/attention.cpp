#include <algorithm>

#include "base/limits.h"
#include "maskforge/patterns.h"
#include "problem/mask/patterns/builder.h"

namespace maskforge::patterns {
namespace {

// `keys_of(queries, add)` calls `add` with the ranges of keys that any of these queries sees.
template <class Keys>
Mask from_tokens(Shape shape, Shape block, Keys keys_of) {
  return from_ranges(shape, block, [&](i64 block_row, std::vector<Range>& ranges) {
    const Range rows = rows_of(block_row, shape, block);
    const i64 shift = shape.cols - shape.rows;
    // Queries in front of the first key see nothing.
    const Range queries{std::max<i64>(0, rows.begin + shift), rows.end + shift};
    if (queries.begin >= queries.end) return;
    keys_of(queries, [&](Range keys) { ranges.push_back(covering(keys, block)); });
  });
}

}  // namespace

Mask causal(Shape shape, Shape block) { return sliding_window(shape, block, kMaxDimension); }

Mask sliding_window(Shape shape, Shape block, i64 window, i64 sinks) {
  check_count("window", window, 1, kMaxDimension);
  check_count("number of sinks", sinks, 0, kMaxDimension);
  return from_tokens(shape, block, [&](Range queries, const auto& add) {
    add({0, std::min(sinks, queries.end)});
    add({queries.begin - window + 1, queries.end});
  });
}

Mask strided(Shape shape, Shape block, i64 stride) {
  check_count("stride", stride, 1, kMaxDimension);
  return from_tokens(shape, block, [&](Range queries, const auto& add) {
    // Gaps that are narrower than a block leave none out.
    if (stride - (queries.end - queries.begin) < block.cols) {
      const i64 first = queries.begin % stride;
      const bool wraps = first + queries.end - queries.begin > stride;
      return add({wraps || queries.begin < stride ? 0 : first, queries.end});
    }
    for (i64 back = (queries.end - 1) / stride * stride; back > stride; back -= stride) {
      add({queries.begin - back, queries.end - back});
    }
    add({queries.begin - stride, queries.end});
  });
}

Mask longformer(Shape shape, Shape block, i64 window, i64 globals) {
  check_count("window", window, 1, 2 * kMaxDimension);
  check_count("number of global tokens", globals, 0, kMaxDimension);
  return from_tokens(shape, block, [&](Range queries, const auto& add) {
    add({0, queries.begin < globals ? shape.cols : globals});
    add({queries.begin - window / 2, queries.end + window / 2});
  });
}

Mask bigbird(Shape shape, Shape block, i64 window, i64 globals, i64 random_blocks, u64 seed) {
  check_count("number of random blocks", random_blocks, 0, kMaxDimension);
  return with_random_blocks(longformer(shape, block, window, globals), random_blocks, seed);
}

}  // namespace maskforge::patterns
