#include "generator/cuda/linear/split_k/splitter.h"
#include "maskforge/patterns.h"
#include "problem/mask/mask_ops.h"
#include "problem/mask/row_grouping.h"
#include "support/catch.h"
#include "support/problems.h"
#include "templates/linear/split_k_config.cuh"

namespace maskforge::test {
namespace {

std::vector<WorkRow> rows_of(const std::vector<i64>& lengths) {
  std::vector<WorkRow> rows;
  i64 first = 0;
  for (const i64 length : lengths) {
    rows.push_back({first, length, 8 * std::ssize(rows), 8});
    first += length;
  }
  return rows;
}

}  // namespace

TEST_CASE("long rows are split to an equal share", "[generator]") {
  Splitter splitter(rows_of({10, 40, 0, 0, 10, 20}));
  const Splitter::Summary whole = splitter.summary({1, 8});
  CHECK(whole.longest == 40);
  const Splitter::Summary split = splitter.summary({4, 8});
  CHECK(split.ctas == 8);
  CHECK(split.longest == 10);
  CHECK(split.empty_outputs == 16);
  // With fewer CTAs the work items grow, so that all still run at once.
  CHECK(splitter.summary({2, 6}).longest == 20);
}

TEST_CASE("work items cover each unit and each output once", "[generator]") {
  const int seed = GENERATE(range(0, 40));
  Random random(seed);
  std::vector<i64> lengths(1 + random.below(200));
  for (i64& length : lengths) length = random.below(pick<i64>(random, {1, 4, 30, 500}));
  const std::vector<WorkRow> rows = rows_of(lengths);
  const Splitter::Rule rule{pick(random, {1, 2, 4, 8}), 1 + random.below(300)};
  const std::vector<u32> words = Splitter(rows).table(rule, 32);

  std::vector<int> units(rows.back().first + rows.back().count);
  std::vector<int> outputs(8 * rows.size());
  for (std::size_t i = 0; i < words.size(); i += 4) {
    const kernels::WorkItem item{words[i], words[i + 1], words[i + 2], words[i + 3]};
    for (u32 unit = 0; unit < item.count; ++unit) ++units.at(item.first + unit);
    for (int row = 0; item.part() == 0 && row < item.outputs(); ++row)
      ++outputs.at(item.first_output + row);
  }
  CAPTURE(seed);
  CHECK(std::ranges::count(units, 1) == std::ssize(units));
  CHECK(std::ranges::count(outputs, 1) == std::ssize(outputs));
}

TEST_CASE("grouping finds the blocks of a mask whose rows were shuffled", "[generator]") {
  const Mask blocks = patterns::uniform({256, 512}, {16, 16}, 0.2);
  std::vector<i32> shuffle(128);
  for (i32 i = 0; i < 128; ++i) shuffle[i] = i * 37 % 128;
  const Mask shuffled = reorder_rows(reblock(blocks, {2, 4}), shuffle);
  CHECK(stored_mask(shuffled, Layout::bsr16).mask.blocks() > 3 * blocks.blocks());
  CHECK(stored_mask(shuffled, Layout::grouped16).mask.blocks() == blocks.blocks());
  CHECK(std::ranges::count(useful_layouts(shuffled, DType::bf16), Layout::grouped16) == 1);
  CHECK(std::ranges::count(useful_layouts(reblock(blocks, {2, 4}), DType::bf16),
                           Layout::grouped16) == 0);
}

TEST_CASE("no layout but the dense one fills a sparse matrix up", "[generator]") {
  CHECK(useful_layouts(patterns::uniform({256, 256}, {1, 1}, 0.2), DType::bf16) ==
        std::vector{Layout::bsr, Layout::dense});
}

TEST_CASE("grouping starts from the longest row, and leaves a ragged one last", "[generator]") {
  const Mask mask({18, 32}, {4, 8}, {0, 1, 4, 6, 8, 9}, {3, 0, 1, 2, 2, 3, 0, 1, 0});
  CHECK(group_block_rows(mask, {8, 8}) == std::vector<i32>{1, 3, 2, 0, 4});
  CHECK(group_block_rows(patterns::uniform({30, 30}, {3, 3}, 0.5), {8, 8}).empty());
}

}  // namespace maskforge::test
