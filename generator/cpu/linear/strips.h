// The walk over BSR values that the CPU families share. A block row is cut into strips, whose
// accumulators fit the registers, and a wide block into subblocks. The columns are cut into slabs,
// whose part of X fits the cache. Strips are finished in groups, so that Y is written in whole
// cache lines. Where W has several parts, rows and strips count within a part.
#pragma once

#include "generator/cpu/ir/module.h"
#include "generator/linear_family.h"

namespace maskforge::cpu {

// The columns of a subblock.
i64 subblock_width(const LinearProblem& problem);

// The heights up to `maximum` that are worth trying for a block.
std::set<int> strip_heights(Shape block, int maximum);

// X is copied in squares of `side` columns. These are the ones that blocks in `block_cols` need.
std::vector<i64> used_squares(const Mask& mask, std::span<const i32> block_cols, int side);

// Part of a block, whose neighbouring rows and columns are so many elements apart.
struct Patch {
  Pointer first;
  i64 row_pitch;
  i64 col_pitch;
};

class Strips {
 public:
  // The work is dealt in this many shares of equal cost.
  static constexpr i64 kShares = 1024;
  // column() may be asked for so many subblocks past the last.
  static constexpr i64 kLookahead = 16;

  // A slab has about `slab_cols` columns, or all of them if that is 0.
  Strips(const LinearProblem& problem, int height, i64 slab_cols = 0);

  i64 count() const { return count_ * problem_.options().parts(); }
  int height() const { return height_; }
  i64 subblock() const { return subblock_; }
  i64 subblocks() const { return mask_.blocks() * subblocks_per_block_; }
  i64 slabs() const { return ceil_div(padded_cols(), slab_cols_); }
  i64 slab_cols() const { return slab_cols_; }
  i64 padded_cols() const { return mask_.grid().cols * mask_.block().cols; }
  i64 group_rows() const;  // at most, margins included
  // A group of FP8 outputs has the rows that share a scale, whatever the strips. These may then
  // reach so many rows past either end, and are computed for both groups.
  i64 margin() const { return problem_.options().fp8_output ? height_ : 0; }
  // The stored values that a walk over all strips meets, and its steps from subblock to subblock.
  double values() const;
  double steps() const;
  // The factor by which reading a strip's rows side by side slows the walk.
  double crowding() const;

  // A row costs as much as `row_cost` of its values, besides them.
  void add_tables(Module& module, i64 row_cost) const;

  // Where a share of an expert's work starts, for for_groups().
  Value start_of_share(Routine& routine, const Value& expert, const Value& share) const;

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
    Value begin, end;  // its subblocks in the slab
    // Unless it is its block row's last, the walk then goes back so many subblocks for the next
    // strip.
    Value rewind = 0;
    Value next_part = 0;
    Value below = 0;  // the first subblock of the next block row in the slab
    Value half = 0;   // 1 in a gated layer's U
  };
  // `body` is generated once for each height.
  void for_strips(Routine& routine, const Value& expert, const Value& begin, const Value& end,
                  const Value& slab, const std::function<void(const Strip&)>& body) const;

  // The rest take the index of a subblock.
  Value column(Routine& routine, const Value& index) const;
  Patch weights(Routine& routine, const Value& part, const Value& index) const;
  // What the walk will read about `bytes` later.
  Patch later_weights(Routine& routine, const Strip& strip, const Value& index, i64 bytes) const;
  void prefetch(Routine& routine, const Strip& strip, const Value& index, i64 bytes) const;

 private:
  Value first_row(const Value& strip) const;
  std::vector<u32> shares(i64 expert, i64 row_cost) const;

  const LinearProblem& problem_;
  const Mask& mask_;
  int height_;
  i64 strips_per_block_;
  i64 rows_;  // of a part, as are the next two
  i64 block_rows_;
  i64 count_;
  i64 subblock_;
  i64 subblocks_per_block_;
  i64 slab_cols_;
  i64 group_;
};

}  // namespace maskforge::cpu
