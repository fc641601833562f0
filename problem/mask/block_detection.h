// Finding the block shape of a pattern of single elements.
#pragma once

#include "problem/mask/mask_ops.h"

namespace maskforge {

// A pattern of single elements as the runs of stored ones in each row. That of a block-sparse
// matrix is far smaller than its entries.
class Runs {
 public:
  explicit Runs(const PatternView& elements);
  // A view. Refuses bounds that do not ascend within the shape, or are not in pairs.
  Runs(Shape shape, std::span<const i64> row_start, std::span<const i32> bounds);
  Runs(const Runs&) = delete;
  Runs& operator=(const Runs&) = delete;

  Shape shape() const { return shape_; }

  // Each run's first column, and the one after its last.
  std::span<const i32> bounds(Range rows) const {
    return bounds_.subspan(row_start_[rows.begin], row_start_[rows.end] - row_start_[rows.begin]);
  }
  std::span<const i32> bounds(i64 row) const { return bounds({row, row + 1}); }

 private:
  Shape shape_;
  std::vector<i64> own_row_start_;
  std::vector<i32> own_bounds_;
  std::span<const i64> row_start_;
  std::span<const i32> bounds_;
};

// The largest block shape at which no element would have to be added.
Shape natural_block(const Runs& runs);
inline Shape natural_block(const PatternView& elements) { return natural_block(Runs(elements)); }

// The same for trained weights, where values inside kept blocks are zero by chance: a few of a
// float type, and up to a quarter of quantised ones. Differs only if the exact block has a side
// of 1.
Shape natural_block_of_weights(const Runs& runs);
inline Shape natural_block_of_weights(const PatternView& elements) {
  return natural_block_of_weights(Runs(elements));
}

}  // namespace maskforge
