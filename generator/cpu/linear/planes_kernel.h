// The kernel of the family `planes`: dW as a sum of outer products over the tokens. A task owns
// equally many stored blocks. For each chunk of the batch it copies X, and dY a band at a time, to
// planes of a few columns. A tile of accumulators takes a strip of dY's rows, and any planes of X
// that the block row needs. Where a block is narrower than a vector, the lanes hold several tokens
// too.
#pragma once

#include <numeric>

#include "generator/family.h"
#include "problem/ops/weight_gradient.h"

namespace maskforge::cpu {

constexpr int kMaxPlanes = 6;  // in a tile

// A plane holds `width` columns of a chunk. Each of its vectors has `depth` tokens of the first
// column, then of the second, and so on.
struct Planes {
  Planes(Shape block, int lanes)
      : width(static_cast<int>(std::gcd(block.cols, lanes))),
        depth(lanes / width),
        per_block(block.cols / width),
        unroll(depth <= 2 ? 4 : 2) {}

  int width;
  int depth;
  i64 per_block;
  int unroll;  // vectors in one iteration of the inner loop
};

Plan planes_plan(const WeightGradient& operation, const Target& target, const Config& config);

}  // namespace maskforge::cpu
