#include "problem/mask/block_detection.h"

#include <algorithm>
#include <array>
#include <functional>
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
constexpr double kMinFill = 0.75;

// By multiplying, so that detection gives the same block on every platform.
double power(double base, i64 exponent) {
  double result = 1;
  for (; exponent > 0; exponent /= 2, base *= base) result *= exponent % 2 == 1 ? base : 1;
  return result;
}

// The blocks of some shape that hold a stored element.
struct Tiling {
  i64 blocks = 0;
  i64 elements = 0;     // of those blocks, within the matrix
  i64 live_places = 0;  // in the block rows and block columns that hold one
};

Tiling tiling_of(const Runs& runs, Shape block) {
  const Shape shape = runs.shape();
  // Positions fit in 32 bits, where division is much faster.
  const auto width = static_cast<u32>(block.cols);
  std::vector<bool> live(ceil_div(shape.cols, block.cols));
  std::vector<bool> seen(live.size());
  std::vector<u32> found;
  Tiling tiling;
  i64 live_rows = 0;
  for (i64 top = 0; top < shape.rows; top += block.rows) {
    const i64 end = std::min(shape.rows, top + block.rows);
    const auto bounds = runs.bounds({top, end});
    for (std::size_t i = 0; i < bounds.size(); i += 2) {
      const u32 last = static_cast<u32>(bounds[i + 1] - 1) / width;
      for (u32 col = static_cast<u32>(bounds[i]) / width; col <= last; ++col) {
        if (!seen[col]) found.push_back(col);
        seen[col] = true;
      }
    }
    for (const u32 col : found) {
      tiling.elements += (end - top) * std::min(block.cols, shape.cols - col * block.cols);
      seen[col] = false;
      live[col] = true;
    }
    tiling.blocks += std::ssize(found);
    live_rows += found.empty() ? 0 : 1;
    found.clear();
  }
  tiling.live_places = live_rows * std::count(live.begin(), live.end(), true);
  return tiling;
}

// Dead rows and columns say nothing about a block, so those that hold no block are left out.
double share_of_holes(const Tiling& tiling) {
  if (tiling.blocks == 0) return 1;
  return static_cast<double>(tiling.live_places - tiling.blocks) /
         static_cast<double>(tiling.live_places);
}

// A block that grows factor by factor, which works because every divisor of the true block is about
// as full as it is.
class Growth {
 public:
  Growth(const Runs& runs, Shape exact) : runs_(runs), block_(exact) {
    const auto bounds = runs.bounds({0, runs.shape().rows});
    for (std::size_t i = 0; i < bounds.size(); i += 2) entries_ += bounds[i + 1] - bounds[i];
  }

  Shape block() const { return block_; }

  // Nothing if even that one is too empty.
  std::optional<Shape> fullest_step() const {
    std::optional<Shape> best;
    double best_fill = kMinFill;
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
    if (fill < kMinFill || (!by_chance && fill < kNearlyFull * explained_fill_)) return false;
    if (by_chance) explained_fill_ *= fill / fill_;
    fill_ = fill;
    block_ = next;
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
    if (area() < 4) return false;
    const double empty = share_of_holes(tiling_of(runs_, block_));
    if (empty == 0) return fill_ >= 0.95 && area() >= 1024;
    return empty > 100 * power(1 - fill_, area());
  }

 private:
  static constexpr std::array kSides{&Shape::cols, &Shape::rows};
  static constexpr std::array<i64, 4> kFactors{2, 3, 5, 7};

  i64 area() const { return block().rows * block().cols; }

  std::optional<Shape> scaled(i64 Shape::*side, i64 factor) const {
    Shape next = block();
    next.*side *= factor;
    if (next.*side > std::min(runs_.shape().*side, kUnconstrained)) return std::nullopt;
    return next;
  }

  double fill_at(Shape next) const {
    const i64 covered = tiling_of(runs_, next).elements;
    return covered == 0 ? 1 : static_cast<double>(entries_) / static_cast<double>(covered);
  }

  const Runs& runs_;
  i64 entries_ = 0;
  Shape block_;
  double fill_ = 1;
  double explained_fill_ = 1;  // what chance zeros alone would leave
};

}  // namespace

Runs::Runs(const PatternView& elements)
    : shape_(elements.shape), own_row_start_(shape_.rows + 1), row_start_(own_row_start_) {
  const auto starts_run = [](std::span<const i32> cols, std::size_t i) {
    return i == 0 || cols[i - 1] + 1 != cols[i];
  };
  i64 count = 0;
  for (i64 row = 0; row < shape_.rows; ++row) {
    const auto cols = elements.row(row);
    for (std::size_t i = 0; i < cols.size(); ++i) count += starts_run(cols, i) ? 2 : 0;
    own_row_start_[row + 1] = count;
  }
  own_bounds_.reserve(count);
  for (i64 row = 0; row < shape_.rows; ++row) {
    const auto cols = elements.row(row);
    for (std::size_t i = 0; i < cols.size(); ++i) {
      if (starts_run(cols, i)) own_bounds_.insert(own_bounds_.end(), {cols[i], cols[i]});
      ++own_bounds_.back();
    }
  }
  bounds_ = own_bounds_;
}

Runs::Runs(Shape shape, std::span<const i64> row_start, std::span<const i32> bounds)
    : shape_(shape), row_start_(row_start), bounds_(bounds) {
  bool sound = std::ssize(row_start) == shape.rows + 1 && row_start.front() == 0 &&
               row_start.back() == std::ssize(bounds) && std::ranges::is_sorted(row_start);
  for (i64 row = 0; sound && row < shape.rows; ++row) {
    const auto own = this->bounds(row);
    sound = own.empty() || (own.size() % 2 == 0 && own.front() >= 0 && own.back() <= shape.cols &&
                            std::ranges::adjacent_find(own, std::greater_equal()) == own.end());
  }
  if (!sound) refuse("the runs of each row must ascend within {}, with gaps", to_string(shape));
}

Shape natural_block(const Runs& runs) {
  // Every place where the pattern changes must be a block's edge.
  const Shape shape = runs.shape();
  Shape block;
  for (i64 row = 0; row < shape.rows && block != kSingle; ++row) {
    if (row > 0 && !std::ranges::equal(runs.bounds(row), runs.bounds(row - 1))) {
      block.rows = std::gcd(block.rows, row);
    }
    for (const i64 bound : runs.bounds(row)) {
      if (bound != shape.cols && block.cols != 1) block.cols = std::gcd(block.cols, bound);
    }
  }
  return {block.rows > 0 ? block.rows : std::min(shape.rows, kUnconstrained),
          block.cols > 0 ? block.cols : std::min(shape.cols, kUnconstrained)};
}

Shape natural_block_of_weights(const Runs& runs) {
  const Shape exact = natural_block(runs);
  if (std::min(exact.rows, exact.cols) > 1) return exact;
  const Growth start(runs, exact);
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
