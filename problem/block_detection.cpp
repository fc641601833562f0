#include "problem/block_detection.h"

#include <algorithm>
#include <array>
#include <numeric>
#include <optional>
#include <tuple>
#include <vector>

namespace maskforge {
namespace {

// Where the pattern would allow any size, this one suits every kernel.
constexpr i64 kUnconstrained = 128;
constexpr Shape kSingle{1, 1};

constexpr double kNearlyFull = 0.99;
constexpr double kLeastFill = 0.75;

// By multiplying, so that detection gives the same block on every platform.
double power(double base, i64 exponent) {
  double result = 1;
  for (; exponent > 0; exponent /= 2, base *= base) result *= exponent % 2 == 1 ? base : 1;
  return result;
}

// Dead rows and columns say nothing about a block, so those that hold no block are left out.
double share_of_holes(const Mask& mask) {
  if (mask.blocks() == 0) return 1;
  i64 live_rows = 0;
  for (i64 row = 0; row < mask.grid().rows; ++row) live_rows += mask.columns(row).empty() ? 0 : 1;
  std::vector<bool> live_cols(mask.grid().cols);
  for (const i32 col : mask.columns()) live_cols[col] = true;
  const i64 places = live_rows * std::count(live_cols.begin(), live_cols.end(), true);
  return static_cast<double>(places - mask.blocks()) / static_cast<double>(places);
}

// A block that grows factor by factor, which works because every divisor of the true block is about
// as full as it is.
class Growth {
 public:
  Growth(const PatternView& elements, Shape exact) : elements_(elements) {
    if (exact != kSingle) coarse_ = reblock(elements, exact);
  }

  Shape block() const { return pattern().block; }

  // Nothing if even that one is too empty.
  std::optional<Shape> fullest_step() const {
    std::optional<Shape> best;
    double best_fill = kLeastFill;
    for (const auto side : kSides) {
      for (const i64 factor : kFactors) {
        const std::optional<Shape> next = scaled(side, factor);
        const double fill = next ? fill_at(*next) : 0;
        if (fill >= kNearlyFull) return next;
        if (fill > best_fill) std::tie(best, best_fill) = std::pair(next, fill);
      }
    }
    return best;
  }

  // The fill may fall by 1% in all, and `with_chance` also by what chance zeros explain: if a share
  // p of the values is zero, then p^n of the blocks of n values were empty, and are now covered.
  bool try_block(Shape next, bool with_chance) {
    const double fill = fill_at(next);
    const bool by_chance =
        with_chance && (area() == 1 || 1 - fill / fill_ <= 2 * power(1 / fill_ - 1, area()));
    if (fill < kLeastFill || (!by_chance && fill < kNearlyFull * explained_fill_)) return false;
    if (by_chance) explained_fill_ *= fill / fill_;
    fill_ = fill;
    coarse_ = reblock(pattern(), next);
    return true;
  }

  void grow(bool with_chance) {
    for (const auto side : kSides) {
      for (const i64 factor : kFactors) {
        std::optional<Shape> next = scaled(side, factor);
        while (next && try_block(*next, with_chance)) next = scaled(side, factor);
      }
    }
  }

  // Whether far more blocks are empty than scattered zeros would leave, or the matrix is large and
  // nearly full.
  bool is_beyond_chance() const {
    if (!coarse_ || area() < 4) return false;
    const double empty = share_of_holes(*coarse_);
    if (empty == 0) return fill_ >= 0.95 && area() >= 1024;
    return empty > 100 * power(1 - fill_, area());
  }

 private:
  static constexpr std::array kSides{&Shape::cols, &Shape::rows};
  static constexpr std::array<i64, 4> kFactors{2, 3, 5, 7};

  PatternView pattern() const { return coarse_ ? PatternView(*coarse_) : elements_; }
  i64 area() const { return block().rows * block().cols; }

  std::optional<Shape> scaled(i64 Shape::*side, i64 factor) const {
    Shape next = block();
    next.*side *= factor;
    if (next.*side > std::min(elements_.shape.*side, kUnconstrained)) return std::nullopt;
    return next;
  }

  double fill_at(Shape next) const {
    const i64 covered = cover_of(pattern(), next).elements;
    return covered == 0
               ? 1
               : static_cast<double>(elements_.columns.size()) / static_cast<double>(covered);
  }

  PatternView elements_;
  std::optional<Mask> coarse_;
  double fill_ = 1;
  double explained_fill_ = 1;  // what chance zeros alone would leave
};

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
  const Growth start(elements, exact);
  // A wrong first factor can look like chance zeros, so the best one is taken.
  const std::optional<Shape> first = start.fullest_step();
  if (!first) return exact;
  Growth lenient = start;
  if (lenient.try_block(*first, true)) lenient.grow(true);
  if (lenient.is_beyond_chance()) return lenient.block();
  Growth strict = start;
  strict.grow(false);
  return strict.block();
}

}  // namespace maskforge
