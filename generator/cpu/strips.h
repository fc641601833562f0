// The walk over BSR values that the CPU families share. A block row is cut into strips, whose sums
// fit the registers, and a wide block into pieces. The columns are cut into slabs, whose part of X
// fits the cache. Strips are finished in groups, so that Y is written in whole cache lines.
#pragma once

#include "generator/cpu/module.h"

namespace maskforge::cpu {

// The columns of a piece.
i64 piece_width(Shape block);

// The heights up to `most` that are worth trying for a block.
std::set<int> strip_heights(Shape block, int most);

class Strips {
 public:
  // The work is dealt in this many shares of equal cost.
  static constexpr i64 kShares = 1024;
  // column() may be asked for so many pieces past the last.
  static constexpr i64 kLookahead = 16;

  // A slab has about `slab_cols` columns, or all of them if that is 0.
  Strips(Mask mask, int height, i64 slab_cols = 0);

  i64 count() const { return count_; }
  i64 piece() const { return piece_; }
  i64 pieces() const { return mask_.blocks() * pieces_per_block_; }
  i64 slabs() const { return ceil_div(padded_cols(), slab_cols_); }
  i64 slab_cols() const { return slab_cols_; }
  i64 padded_cols() const { return mask_.grid().cols * mask_.block().cols; }
  i64 group_rows() const { return group_ * height_; }  // at most
  // The stored values that a walk over all strips meets, and its steps from piece to piece.
  double values() const;
  double steps() const;

  // A row costs as much as `row_cost` of its values, besides them.
  void add_tables(Module& module, i64 row_cost) const;

  Value first_strip_of_share(Routine& routine, const Value& share) const;

  struct Group {
    Value begin, end;  // strips
    Value row, rows;   // within the matrix
  };
  void for_groups(Routine& routine, const Value& begin, const Value& end,
                  const std::function<void(const Group&)>& body) const;

  struct Strip {
    int height;
    Value row;
    Value part;        // which of its block row's strips it is
    Value begin, end;  // its pieces in the slab
    // Unless it is its block row's last, the walk then goes back so many pieces for the next strip.
    Value rewind = 0;
    Value next_part = 0;
  };
  // `body` is generated once for each height.
  void for_strips(Routine& routine, const Value& begin, const Value& end, const Value& slab,
                  const std::function<void(const Strip&)>& body) const;

  // The rest take the index of a piece. Rows of the weights are a block's width apart.
  Value column(Routine& routine, const Value& index) const;
  Pointer weights(const Pointer& values, const Strip& strip, const Value& index) const;
  // Fetches what the walk will read about `bytes` later.
  void prefetch(const Pointer& values, const Strip& strip, const Value& index, i64 bytes) const;

 private:
  Value first_row(const Value& strip) const;
  Value offset(const Value& part, const Value& index) const;
  std::vector<u32> shares(i64 row_cost) const;

  Mask mask_;
  int height_;
  i64 strips_per_block_;
  i64 count_;
  i64 piece_;
  i64 pieces_per_block_;
  i64 slab_cols_;
  i64 group_;
};

}  // namespace maskforge::cpu
