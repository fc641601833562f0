// Which keys causal and window masking leave to the queries of one sequence.
#pragma once

#include "problem/ops/attention.h"

namespace maskforge {

class CausalWindow {
 public:
  // For a sequence of the given numbers of queries and keys.
  CausalWindow(const AttentionParameters& options, Shape lengths)
      : causal_(options.causal),
        window_(options.window),
        sinks_(options.sinks),
        shift_(options.align_first ? 0 : lengths.cols - lengths.rows) {}

  i64 position(i64 query) const { return query + shift_; }

  bool shows(i64 query, i64 key) const { return shows_any({query, query + 1}, {key, key + 1}); }

  // Neither range may be empty.
  bool shows_any(Range queries, Range keys) const {
    const i64 first = position(queries.begin);
    const i64 last = position(queries.end - 1);
    if (causal_ && keys.begin > last) return false;
    return window_ == 0 || keys.begin < sinks_ ||
           (keys.begin - last < window_ && first - (keys.end - 1) < window_);
  }

  bool shows_all(Range queries, Range keys) const {
    const i64 first = position(queries.begin);
    const i64 last = position(queries.end - 1);
    if (causal_ && keys.end - 1 > first) return false;
    return window_ == 0 || keys.end <= sinks_ ||
           (keys.end - 1 - first < window_ && last - std::max(keys.begin, sinks_) < window_);
  }

 private:
  bool causal_;
  i64 window_;
  i64 sinks_;
  i64 shift_;
};

// The mask's row for the query at a position, in decoding.
inline i64 decoding_row(const Mask& mask, i64 position) {
  return std::max<i64>(0, position - (mask.shape().cols - mask.shape().rows));
}

// The elements of one block along a side of `extent`.
constexpr Range block_range(i64 index, i64 side, i64 extent) {
  return {index * side, std::min(extent, (index + 1) * side)};
}

}  // namespace maskforge
