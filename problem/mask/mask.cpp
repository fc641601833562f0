#include "maskforge/mask.h"

#include <algorithm>

#include "base/hash.h"
#include "base/limits.h"
#include "problem/mask/mask_codec.h"

namespace maskforge {

struct Mask::Data {
  Shape shape;
  Shape block;
  std::vector<i64> row_start;
  std::vector<i32> columns;
  std::string hash;
};

namespace {

void check_row_start(const Mask& mask) {
  const auto starts = mask.row_start();
  if (std::ssize(starts) != mask.grid().rows + 1) {
    refuse("a {} mask in blocks of {} needs {} row starts, but got {}", to_string(mask.shape()),
           to_string(mask.block()), mask.grid().rows + 1, starts.size());
  }
  if (starts.front() != 0 || starts.back() != mask.blocks() ||
      !std::is_sorted(starts.begin(), starts.end())) {
    refuse("row starts must rise from 0 to the number of columns given, {}", mask.blocks());
  }
}

void check_columns(const Mask& mask) {
  const Shape grid = mask.grid();
  for (i64 row = 0; row < grid.rows; ++row) {
    i64 previous = -1;
    for (const i32 col : mask.columns(row)) {
      if (col < 0 || col >= grid.cols) {
        refuse("block row {} has column {}, but there are {} block columns", row, col, grid.cols);
      }
      if (col <= previous) {
        refuse("block row {} has column {} after {}; sort the columns and merge duplicates", row,
               col, previous);
      }
      previous = col;
    }
  }
}

}  // namespace

Mask::Mask(Shape shape, Shape block, std::vector<i64> row_start, std::vector<i32> columns) {
  check_extent("shape", shape);
  check_extent("block", block);
  check_blocks(std::ssize(columns));
  const auto data =
      std::make_shared<Data>(Data{shape, block, std::move(row_start), std::move(columns), {}});
  data_ = data;
  check_row_start(*this);
  check_columns(*this);
  data->hash = hash_bytes(encode_mask(*this));
}

Shape Mask::shape() const { return data_->shape; }
Shape Mask::block() const { return data_->block; }

Shape Mask::grid() const {
  return {ceil_div(shape().rows, block().rows), ceil_div(shape().cols, block().cols)};
}

i64 Mask::blocks() const { return std::ssize(data_->columns); }

double Mask::density() const {
  return static_cast<double>(blocks()) / static_cast<double>(grid().rows * grid().cols);
}

std::span<const i64> Mask::row_start() const { return data_->row_start; }
std::span<const i32> Mask::columns() const { return data_->columns; }

std::span<const i32> Mask::columns(i64 block_row) const {
  const std::vector<i64>& starts = data_->row_start;
  if (block_row < 0 || block_row + 1 >= std::ssize(starts)) {
    refuse("there is no block row {} among {}", block_row, starts.size() - 1);
  }
  return columns().subspan(starts[block_row], starts[block_row + 1] - starts[block_row]);
}

const std::string& Mask::hash() const { return data_->hash; }

}  // namespace maskforge
