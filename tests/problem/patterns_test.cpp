#include "maskforge/patterns.h"

#include <bit>

#include "problem/ops/linear.h"
#include "samples.h"

namespace maskforge::test {
namespace {

bool is_symmetric(const Mask& mask) {
  return mask.hash() == mask_of(transposed(matrix_of(mask, false)), {.block = mask.block()}).hash();
}

i64 longest_row(const Mask& mask) {
  i64 longest = 0;
  for (i64 row = 0; row < mask.grid().rows; ++row)
    longest = std::max(longest, std::ssize(mask.columns(row)));
  return longest;
}

}  // namespace

TEST_CASE("attention patterns match their definitions, token by token", "[problem]") {
  const int seed = GENERATE(range(0, 200));
  CAPTURE(seed);
  Random random(seed);
  const Shape shape{1 + random.below(40), 1 + random.below(40)};
  const Shape block{1 + random.below(5), 1 + random.below(5)};
  const i64 size = 1 + random.below(14);
  const i64 first = random.below(4);
  const auto where = [&](auto sees) {
    return mask_where(shape, block,
                      [&](i64 row, i64 key) {
                        const i64 query = row + shape.cols - shape.rows;
                        return query >= 0 && sees(query, key);
                      })
        .hash();
  };
  CHECK(patterns::causal(shape, block).hash() == where([](i64 q, i64 k) { return k <= q; }));
  CHECK(patterns::sliding_window(shape, block, size, first).hash() ==
        where([&](i64 q, i64 k) { return k <= q && (q - k < size || k < first); }));
  CHECK(patterns::strided(shape, block, size).hash() ==
        where([&](i64 q, i64 k) { return k <= q && (q - k <= size || (q - k) % size == 0); }));
  CHECK(patterns::longformer(shape, block, size, first).hash() ==
        where([&](i64 q, i64 k) { return std::abs(q - k) <= size / 2 || q < first || k < first; }));
}

TEST_CASE("BigBird adds random blocks to each row of Longformer", "[problem]") {
  const Mask base = patterns::longformer({96, 96}, {4, 4}, 8, 4);
  const Mask mask = patterns::bigbird({96, 96}, {4, 4}, 8, 4, 3, GENERATE(0, 1));
  for (i64 row = 0; row < 24; ++row) {
    CHECK(std::ranges::includes(mask.columns(row), base.columns(row)));
    CHECK(mask.columns(row).size() == std::min<std::size_t>(24, base.columns(row).size() + 3));
  }
}

TEST_CASE("structured patterns match their definitions", "[problem]") {
  const auto where = [](Shape shape, Shape block, auto wanted) {
    return mask_where(shape, block, wanted).hash();
  };
  CHECK(patterns::banded({21, 21}, {2, 3}, 4).hash() ==
        where({21, 21}, {2, 3}, [](i64 r, i64 c) { return std::abs(r - c) <= 4; }));
  CHECK(patterns::banded({4, 12}, {1, 1}, 0).hash() ==
        where({4, 12}, {1, 1}, [](i64 r, i64 c) { return c / 3 == r; }));
  CHECK(patterns::block_diagonal({12, 24}, {2, 2}, 3).hash() ==
        where({12, 24}, {2, 2}, [](i64 r, i64 c) { return r / 4 == c / 8; }));
  CHECK(patterns::butterfly({13, 26}, {1, 1}, 3).hash() ==
        where({13, 26}, {1, 1},
              [](u64 r, u64 c) { return std::popcount(r ^ c / 2) <= 1 && (r ^ c / 2) < 8; }));
  CHECK(patterns::watts_strogatz({9, 9}, {1, 1}, 2, 0).hash() ==
        where({9, 9}, {1, 1}, [](i64 r, i64 c) { return (r - c + 11) % 9 <= 4; }));
}

TEST_CASE("random patterns have their counts and their character", "[problem]") {
  const u64 seed = GENERATE(0, 1, 2);
  const Shape shape{400, 400};
  CHECK(patterns::uniform(shape, {2, 2}, 0.1, seed).blocks() == 4000);
  const Mask rows = patterns::equal_rows(shape, {2, 2}, 0.1, seed);
  CHECK((rows.blocks() == 4000 && longest_row(rows) == 20));
  const Mask hubs = patterns::barabasi_albert(shape, {2, 2}, 2, seed);
  CHECK(hubs.blocks() == 200 + 2 * (3 + 2 * 197));
  CHECK((is_symmetric(hubs) && longest_row(hubs) > 20));
  const Mask ring = patterns::watts_strogatz(shape, {2, 2}, 2, 0.3, seed);
  CHECK(ring.blocks() == 200 * 5);
  CHECK((is_symmetric(ring) && longest_row(ring) > 5 && longest_row(ring) < 15));
}

TEST_CASE("a seed gives the same mask on every platform and in every release", "[problem]") {
  const Shape shape{256, 192};
  const Shape block{4, 4};
  CHECK(patterns::uniform(shape, block, 0.1, 7).hash() == "7ea7690094e911eb3a39a39bb9e7e7f7");
  CHECK(patterns::uniform(shape, block, 0.5, 7).hash() == "5398d9961f5f3b602f9d7775d5ed8a1a");
  CHECK(patterns::equal_rows(shape, block, 0.1, 7).hash() == "32ea0db8e88589d4d157e39bd36cee64");
  CHECK(patterns::barabasi_albert(shape, block, 3, 7).hash() == "1676f6ef5b11d359f18ab1adff6dd521");
  CHECK(patterns::watts_strogatz(shape, block, 3, 0.1, 7).hash() ==
        "680b7e36b9c73045fc8592afe446bbf2");
  CHECK(patterns::bigbird(shape, block, 16, 4, 3, 7).hash() == "45e3f1145d7bafa43ce7bdafab7898ed");
}

TEST_CASE("the limit on weights is for layers, and not for masks", "[problem]") {
  const Mask mask = patterns::causal({1 << 20, 1 << 20}, {4096, 4096});
  CHECK(mask.blocks() == 256 * 257 / 2);
  CHECK_REFUSED(Linear(mask, {}), "more values than the limit");
}

TEST_CASE("a pattern past the limits is refused", "[problem]") {
  const Shape huge{1 << 24, 1 << 24};
  CHECK_REFUSED(patterns::causal(huge, {1, 1}), "limit");
  CHECK_REFUSED(patterns::equal_rows(huge, {1, 1}, 0.5), "limit");
  CHECK_REFUSED(patterns::barabasi_albert(huge, {1, 1}, 100), "limit");
  CHECK_REFUSED(patterns::block_diagonal({8, 8}, {4, 4}, 3), "from 1 to 2");
  CHECK_REFUSED(patterns::sliding_window({8, 8}, {4, 4}, 0), "the window is 0");
}

}  // namespace maskforge::test
