#include "problem/mask/assembly.h"

#include <algorithm>

#include "base/limits.h"

namespace maskforge {
namespace {

class Assembler {
 public:
  // Appends blocks to the current row, moved to the right by `shift` block columns.
  void take(const Mask& from, const BlockRun& run, i64 shift = 0) {
    if (run.blocks.begin == run.blocks.end) return;
    for (const i32 col :
         from.columns().subspan(run.blocks.begin, run.blocks.end - run.blocks.begin)) {
      columns_.push_back(static_cast<i32>(col + shift));
    }
    runs_.push_back(run);
  }

  void end_row() { row_start_.push_back(std::ssize(columns_)); }

  Assembly finish(Shape shape, Shape block) {
    return {Mask(shape, block, std::move(row_start_), std::move(columns_)), std::move(runs_)};
  }

 private:
  std::vector<i64> row_start_{0};
  std::vector<i32> columns_;
  std::vector<BlockRun> runs_;
};

Range blocks_of_row(const Mask& mask, i64 row) {
  return {mask.row_start()[row], mask.row_start()[row + 1]};
}

Shape with_length(Shape shape, Axis axis, i64 length) {
  return axis == Axis::rows ? Shape{length, shape.cols} : Shape{shape.rows, length};
}

Shape joined_shape(const std::vector<Mask>& parts, Axis axis) {
  if (parts.empty()) refuse("there is nothing to concatenate");
  const Mask& first = parts.front();
  i64 length = 0;
  i64 blocks = 0;
  for (const Mask& part : parts) {
    if (part.block() != first.block()) {
      refuse("cannot concatenate blocks of {} and {}; load the parts with one block",
             to_string(first.block()), to_string(part.block()));
    }
    if (with_length(part.shape(), axis, 0) != with_length(first.shape(), axis, 0)) {
      refuse("cannot concatenate {} and {} along {}: their other sides differ",
             to_string(first.shape()), to_string(part.shape()), name_of(axis));
    }
    if (length % along(axis, first.block()) != 0) {
      refuse("a part would start at {} along {}, inside a block of {}; use a block that divides it",
             length, name_of(axis), to_string(first.block()));
    }
    length += along(axis, part.shape());
    blocks += part.blocks();
  }
  const Shape shape = with_length(first.shape(), axis, length);
  check_extent("shape", shape);
  check_blocks(blocks);
  return shape;
}

}  // namespace

void check_range(Shape shape, Axis axis, Range range) {
  if (range.begin < 0 || range.begin >= range.end || range.end > along(axis, shape)) {
    refuse("{} {} to {} are no part of the shape {}", name_of(axis), range.begin, range.end,
           to_string(shape));
  }
}

Assembly slice_blocks(const Mask& mask, Axis axis, Range range) {
  const i64 length = along(axis, mask.shape());
  const i64 side = along(axis, mask.block());
  check_range(mask.shape(), axis, range);
  if (range.begin % side != 0 || (range.end % side != 0 && range.end != length)) {
    refuse("{} {} to {} cut through blocks of {}; use a block that divides both", name_of(axis),
           range.begin, range.end, to_string(mask.block()));
  }
  const Range kept{range.begin / side, ceil_div(range.end, side)};
  const Range rows = axis == Axis::rows ? kept : Range{0, mask.grid().rows};
  const Range cols = axis == Axis::cols ? kept : Range{0, mask.grid().cols};
  Assembler result;
  for (i64 row = rows.begin; row < rows.end; ++row) {
    const auto columns = mask.columns(row);
    const auto first_from = [&](i64 col) {
      return mask.row_start()[row] + (std::ranges::lower_bound(columns, col) - columns.begin());
    };
    result.take(mask, {0, {first_from(cols.begin), first_from(cols.end)}}, -cols.begin);
    result.end_row();
  }
  return result.finish(with_length(mask.shape(), axis, range.end - range.begin), mask.block());
}

Assembly concat_blocks(const std::vector<Mask>& parts, Axis axis) {
  const Shape shape = joined_shape(parts, axis);
  Assembler result;
  if (axis == Axis::rows) {
    for (std::size_t part = 0; part < parts.size(); ++part) {
      for (i64 row = 0; row < parts[part].grid().rows; ++row) {
        result.take(parts[part], {part, blocks_of_row(parts[part], row)});
        result.end_row();
      }
    }
  } else {
    for (i64 row = 0; row < parts.front().grid().rows; ++row) {
      i64 shift = 0;
      for (std::size_t part = 0; part < parts.size(); ++part) {
        result.take(parts[part], {part, blocks_of_row(parts[part], row)}, shift);
        shift += parts[part].grid().cols;
      }
      result.end_row();
    }
  }
  return result.finish(shape, parts.front().block());
}

Assembly best_blocks(const Mask& mask, std::span<const long double> scores, i64 count) {
  std::vector<i32> order;
  for (i32 index = 0; index < mask.blocks(); ++index) {
    if (scores[index] > 0) order.push_back(index);
  }
  count = std::min(count, std::ssize(order));
  std::nth_element(order.begin(), order.begin() + count, order.end(), [&](i32 a, i32 b) {
    return scores[a] != scores[b] ? scores[a] > scores[b] : a < b;
  });
  std::vector<bool> kept(mask.blocks());
  for (const i32 index : std::span(order).first(count)) kept[index] = true;

  Assembler result;
  for (i64 row = 0; row < mask.grid().rows; ++row) {
    const Range blocks = blocks_of_row(mask, row);
    for (i64 index = blocks.begin; index < blocks.end; ++index) {
      if (kept[index]) result.take(mask, {0, {index, index + 1}});
    }
    result.end_row();
  }
  return result.finish(mask.shape(), mask.block());
}

Mask Mask::slice(Axis axis, Range range) const { return slice_blocks(*this, axis, range).mask; }

Mask Mask::concat(const std::vector<Mask>& parts, Axis axis) {
  return concat_blocks(parts, axis).mask;
}

}  // namespace maskforge
