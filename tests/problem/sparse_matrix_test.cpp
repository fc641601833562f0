#include "io/matrix_file.h"
#include "maskforge/patterns.h"
#include "problem/mask/assembly.h"
#include "problem/mask/pruning.h"
#include "samples.h"
#include "support/scratch.h"

namespace maskforge::test {
namespace {

Rows rows_in(const SparseMatrix& weights) { return rows_of(matrix_of(weights)); }

SparseMatrix dense_of(const std::vector<double>& values, Shape shape, Shape block) {
  return {patterns::uniform(shape, block, 1),
          {values.data(), DType::f64, {shape.rows, shape.cols}}};
}

}  // namespace

TEST_CASE("a slice has its part of the values, and slices join up again", "[problem]") {
  Random random(GENERATE(range(0, 30)));
  const Axis axis = GENERATE(Axis::rows, Axis::cols);
  const Mask mask = random_mask(random);
  const Matrix matrix = random_values(mask, DType::bf16, random);
  const SparseMatrix whole = weights_of(matrix, mask, false, DType::bf16);
  const i64 length = along(axis, mask.shape());
  const i64 cut = random.below(along(axis, mask.grid())) * along(axis, mask.block());

  const SparseMatrix tail = whole.slice(axis, {cut, length});
  Rows expected = rows_of(matrix);
  if (axis == Axis::rows) expected.erase(expected.begin(), expected.begin() + cut);
  for (auto& row : expected) row.erase(row.begin(), row.begin() + (axis == Axis::cols ? cut : 0));
  CHECK(rows_in(tail) == expected);
  CHECK(mask.slice(axis, {cut, length}).hash() == tail.mask().hash());
  if (cut == 0) return;
  const SparseMatrix head = whole.slice(axis, {0, cut});
  CHECK(rows_in(SparseMatrix::concat({head, tail}, axis)) == rows_of(matrix));
  CHECK(Mask::concat({head.mask(), tail.mask()}, axis).hash() == mask.hash());
}

TEST_CASE("cuts and joints must be at the edges of blocks", "[problem]") {
  const Mask mask = patterns::uniform({10, 8}, {4, 4}, 1);
  CHECK_REFUSED(mask.slice(Axis::rows, {2, 8}), "cut through blocks of 4x4");
  CHECK_REFUSED(mask.slice(Axis::cols, {4, 12}), "no part of the shape 10x8");
  CHECK_REFUSED(Mask::concat({mask, mask}, Axis::rows), "would start at 10");
  CHECK_REFUSED(Mask::concat({mask, mask.slice(Axis::rows, {0, 4})}, Axis::cols), "10x8 and 4x8");
  CHECK_REFUSED(Mask::concat({mask, reblock(mask, {2, 2})}, Axis::cols), "4x4 and 2x2");
  CHECK_REFUSED(Mask::concat({}, Axis::rows), "nothing");
  CHECK_REFUSED(SparseMatrix(mask, {&mask, DType::f32, {8, 10}}), "takes (10, 8) or (6, 4, 4)");
}

TEST_CASE("pruning keeps the blocks of the largest norm", "[problem]") {
  const SparseMatrix weights = dense_of({3, 3, -5, 0, 0, 0, 4, 3}, {2, 4}, {1, 2});
  CHECK(rows_in(weights.prune(0.25)) == Rows{{0, 0, -5, 0}, {0, 0, 0, 0}});
  CHECK(rows_in(weights.prune(0.5)) == Rows{{0, 0, -5, 0}, {0, 0, 4, 3}});
  CHECK(weights.prune(1).mask().blocks() == 3);
  CHECK(weights.prune(0).mask().blocks() == 0);
  CHECK_REFUSED(weights.prune(2), "from 0 to 1");
  CHECK_REFUSED(dense_of({std::nan("")}, {1, 1}, {1, 1}).prune(1), "NaN");
}

TEST_CASE("pruning a file's entries is pruning its blocks", "[problem]") {
  Random random(GENERATE(range(0, 20)));
  const Matrix matrix = random_values(random_mask(random), DType::f32, random);
  const Mask mask = mask_of(matrix, {.block = {1 + random.below(5), 1 + random.below(5)}});
  const SparseMatrix expected = weights_of(matrix, mask, false, DType::f32).prune(0.3);
  const Mask pruned = pruned_mask(matrix, mask, false, 0.3);
  CHECK(pruned.hash() == expected.mask().hash());
  CHECK(rows_of(entries_within(matrix, pruned, false)) == rows_in(expected));
}

TEST_CASE("weights load in the file's type, or in the one asked for", "[problem]") {
  const Scratch scratch;
  const std::string file = scratch.write("w.csv", "0.5,0\n");
  const SparseMatrix wide = SparseMatrix::load(file);
  const SparseMatrix grid = SparseMatrix::load(file, {.block = {1, 2}, .grid = true}, DType::f16);
  CHECK(wide.values().dtype == DType::f64);
  CHECK(grid.values().shape == std::vector<i64>{1, 1, 2});
  CHECK(rows_in(grid) == Rows{{0.5, 0.5, 0, 0}});
  CHECK_REFUSED(SparseMatrix::concat({wide, grid}, Axis::cols), "f64 and f16");
}

}  // namespace maskforge::test
