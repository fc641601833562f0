#include "problem/block_detection.h"

#include <algorithm>
#include <numeric>

namespace maskforge {
namespace {

// Where the pattern would allow any size, this one suits every kernel.
constexpr i64 kUnconstrained = 128;
constexpr Shape kSingle{1, 1};

}  // namespace

Shape natural_block(const PatternView& elements) {
  // Every place where the pattern changes must be a block's edge.
  const Shape shape = elements.shape;
  Shape block;
  for (i64 row = 0; row < shape.rows && block != kSingle; ++row) {
    const auto cols = elements.row(row);
    if (row > 0 && !std::ranges::equal(cols, elements.row(row - 1))) {
      block.rows = std::gcd(block.rows, row);
    }
    for (std::size_t i = 0; i < cols.size() && block.cols != 1; ++i) {
      const i64 end = cols[i] + 1;
      if (i == 0 || cols[i - 1] + 1 != cols[i]) block.cols = std::gcd(block.cols, cols[i]);
      if (i + 1 == cols.size() ? end != shape.cols : cols[i + 1] != end) {
        block.cols = std::gcd(block.cols, end);
      }
    }
  }
  return {block.rows > 0 ? block.rows : std::min(shape.rows, kUnconstrained),
          block.cols > 0 ? block.cols : std::min(shape.cols, kUnconstrained)};
}

Shape natural_block_of_weights(const PatternView& elements) {
  const Shape exact = natural_block(elements);
  if (std::min(exact.rows, exact.cols) > 1) return exact;
  // Every divisor of the true block is nearly full too, so it can be reached factor by factor.
  std::optional<Mask> coarse;
  if (exact != kSingle) coarse = reblock(elements, exact);
  for (const auto side : {&Shape::cols, &Shape::rows}) {
    for (const i64 factor : {2, 3, 5, 7}) {
      while (true) {
        const PatternView pattern = coarse ? PatternView(*coarse) : elements;
        Shape block = pattern.block;
        block.*side *= factor;
        if (block.*side > std::min(elements.shape.*side, kUnconstrained) ||
            99 * cover_of(pattern, block).elements > 100 * std::ssize(elements.columns)) {
          break;
        }
        coarse = reblock(pattern, block);
      }
    }
  }
  return coarse ? coarse->block() : exact;
}

}  // namespace maskforge
