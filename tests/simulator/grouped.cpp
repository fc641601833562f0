// Runs the grouped kernel's tables and tensor maps.

#include "simulator/kernel.h"

namespace maskforge::test {
namespace {

// The accumulators of one token and one row of the stacked mask.
double sum_of(const SimulatedKernel& kernel, i64 token, i64 block_row, i64 row, i64 joined_row) {
  const Shape block{kernel.field("block_rows"), kernel.field("block_cols")};
  const bool transposed = kernel.flag("w_transposed");
  const std::vector<u32>& starts = kernel.table("row_start");
  double sum = 0;
  for (i64 at = starts.at(joined_row); at < starts.at(joined_row + 1); ++at) {
    const i64 own = at + starts.at(block_row) - starts.at(joined_row);
    const i64 index = kernel.flag("has_slots") ? kernel.table("slots").at(own) : own;
    for (i64 col = 0; col < block.cols; ++col) {
      sum += kernel.load("x_boxes", token, kernel.table("columns").at(at) * block.cols + col) *
             (transposed ? kernel.load("w_boxes", index * block.cols + col, row)
                         : kernel.load("w_boxes", index * block.rows + row, col));
    }
  }
  return sum;
}

}  // namespace

void interpret_grouped(const SimulatedKernel& kernel) {
  const i64 block_rows = kernel.field("block_rows");
  const i64 part_rows = kernel.field("part_block_rows");
  expect(block_rows % kernel.field("tile_rows") == 0, "a job lies in one row of blocks");
  expect(kernel.box("x_boxes") ==
             Shape{std::min(32, kernel.field("tokens")), kernel.field("tile_cols")},
         "a box is a unit of tokens");
  kernel.fill_last_rows(kernel.field("experts"));
  i64 expert = 0;
  for (const Range run : kernel.runs(kernel.field("experts"))) {
    for (i64 i = run.begin * kernel.number("rows"); i < run.end * kernel.number("rows"); ++i) {
      const i64 token = i / kernel.number("rows");
      const i64 row = i % kernel.number("rows");
      const i64 gate = expert * kernel.sides() * part_rows + row / block_rows;
      const i64 up = gate + part_rows;
      kernel.store_output(expert, token, row,
                          {sum_of(kernel, token, gate, row % block_rows, gate),
                           kernel.sides() == 1 ? 0
                                               : sum_of(kernel, token, up, row % block_rows,
                                                        kernel.flag("joint") ? gate : up)});
    }
    ++expert;
  }
}

}  // namespace maskforge::test
