#include "maskforge/patterns.h"
#include "problem/mask/block_detection.h"
#include "problem/mask/mask_codec.h"
#include "samples.h"

namespace maskforge::test {

TEST_CASE("the mask hash covers the frozen encoding, and never changes", "[problem]") {
  const Mask mask({5, 300}, {2, 1}, {0, 2, 2, 3}, {0, 200, 7});
  const Bytes frozen{5, 0xac, 2, 2, 1, 2, 0, 0xc7, 1, 0, 1, 7};
  CHECK(encode_mask(mask) == frozen);
  CHECK(mask.hash() == "d7c71489071da40d274c5ff146288faf");
  CHECK(decode_mask(frozen).hash() == mask.hash());
  CHECK(Mask({6, 300}, {2, 1}, {0, 2, 2, 3}, {0, 200, 7}).hash() != mask.hash());
}

TEST_CASE("a mask refuses indices that are not BSR's", "[problem]") {
  CHECK_REFUSED(Mask({0, 4}, {2, 2}, {0}, {}), "each side must be from 1");
  CHECK_REFUSED(Mask({4, 4}, {2, 2}, {0, 1}, {0}), "needs 3 row starts");
  CHECK_REFUSED(Mask({4, 4}, {2, 2}, {0, 2, 1}, {0}), "row starts must rise");
  CHECK_REFUSED(Mask({4, 4}, {2, 2}, {0, 1, 1}, {2}), "there are 2 block columns");
  CHECK_REFUSED(Mask({4, 4}, {2, 2}, {0, 2, 2}, {1, 1}), "merge duplicates");
}

TEST_CASE("reblocking stores exactly the blocks that hold an element", "[problem]") {
  Random random(GENERATE(range(0, 30)));
  const Mask mask = random_mask(random);
  const Shape block{1 + random.below(9), 1 + random.below(9)};
  const Mask expected =
      mask_where(mask.shape(), block, [&](i64 row, i64 col) { return holds(mask, row, col); });
  CHECK(reblock(mask, block).hash() == expected.hash());
  CHECK(cover_of(mask, block).blocks == expected.blocks());
  CHECK(cover_of(mask, block).elements == reblock(expected, {1, 1}).blocks());
}

TEST_CASE("the block of a pattern is detected, ragged or not", "[problem]") {
  const Shape block = GENERATE(Shape{1, 1}, Shape{3, 3}, Shape{4, 8}, Shape{10, 1}, Shape{32, 32});
  const i64 ragged = GENERATE(0, 1);
  const Mask mask =
      patterns::uniform({9 * block.rows + ragged, 11 * block.cols + ragged}, block, 0.3, 1);
  CHECK(natural_block(reblock(mask, {1, 1})) == block);
}

TEST_CASE("a stray zero hides the block of a bare pattern, but not of weights", "[problem]") {
  const Shape block = GENERATE(Shape{4, 4}, Shape{6, 16}, Shape{32, 32});
  const Mask mask = patterns::uniform({8 * block.rows, 8 * block.cols}, block, 0.3, 2);
  Matrix matrix = matrix_of(mask, false);
  matrix.traits = {};
  matrix.columns.pop_back();
  for (i64& start : matrix.row_start) start = std::min(start, std::ssize(matrix.columns));
  CHECK(mask_of(matrix, {}).block() == Shape{1, 1});
  matrix.traits.weighted = true;
  CHECK(mask_of(matrix, {}).hash() == mask.hash());
  CHECK(natural_block_of_weights(patterns::uniform({64, 64}, {1, 1}, 0.5)) == Shape{1, 1});
}

TEST_CASE("runs give the block of their elements, and must be sound", "[problem]") {
  const std::vector<i64> starts{0, 2, 4};
  const auto block_of = [&](const std::vector<i32>& bounds) {
    return natural_block(Runs({2, 9}, starts, bounds));
  };
  CHECK(block_of({3, 9, 3, 9}) == Shape{2, 3});
  CHECK(block_of({0, 4, 8, 9}) == Shape{1, 4});
  CHECK_REFUSED(block_of({3, 3, 0, 9}), "must ascend within 2x9");
  CHECK_REFUSED(block_of({3, 10, 0, 9}), "must ascend");
  CHECK_REFUSED(block_of({3, 9}), "must ascend");
}

}  // namespace maskforge::test
