#include "support/fine.h"

#include "base/dtype.h"
#include "maskforge/patterns.h"
#include "problem/weights/fine.h"
#include "support/catch.h"
#include "support/fixture.h"

namespace maskforge::test {
namespace {

bool has_layout(const Mask& mask, const LinearParameters& options, Layout layout) {
  return std::ranges::count(Linear(mask, options).layouts(), layout) > 0;
}

// Of single elements.
template <class Keeps>
Mask mask_where(Shape shape, Keeps keeps) {
  std::vector<i64> row_start{0};
  std::vector<i32> columns;
  for (i64 row = 0; row < shape.rows; ++row) {
    for (i32 col = 0; col < shape.cols; ++col) {
      if (keeps(row, col)) columns.push_back(col);
    }
    row_start.push_back(std::ssize(columns));
  }
  return {shape, {1, 1}, row_start, columns};
}

}  // namespace

TEST_CASE("the tables and tiles of 2:4 and of bitmaps compute the product", "[generator][fine]") {
  const Layout layout = GENERATE(Layout::two_of_four, Layout::bitmap);
  const SimulatedDevice device;
  const std::vector<std::string> names = fine_families(layout, device.target());
  REQUIRE(names.size() == 2);
  for (int seed = 0; seed < seeds(40); ++seed) {
    Random random(seed);
    const VariantCase each = random_fine(names[seed % 2], layout, device.target(), random);
    const i64 batch = pick<i64>(random, {1, 17, 67});
    CAPTURE(seed, each.description, batch);
    CHECK(fine_error(device, each, compile(device, each.problem, each.config, each.binding), batch,
                     random) == kNoError);
  }
}

TEST_CASE("a layer that skips zeros has a kernel for every call", "[generator][fine]") {
  const Layout layout = GENERATE(Layout::two_of_four, Layout::bitmap);
  Random random(1);
  for (const char* const arch : {"sm_75", "sm_80", "sm_86", "sm_90a", "sm_120", "x86-64-v3"}) {
    const Target target = generic_target(arch);
    for (int i = 0; i < 3; ++i) {
      const Problem problem = draw_fine(layout, random);
      CAPTURE(arch, describe(linear_of(problem)), problem.batch);
      CHECK_NOTHROW(fallback_config(all_candidates(problem, target),
                                    target.has(Feature::mma) ? layout : Layout::bsr));
    }
  }
}

TEST_CASE("very fine masks need no promise", "[generator][fine]") {
  const Shape shape{1024, 2048};
  const Mask two_of_four = mask_where(shape, [](i64 row, i64 col) { return (row + col) % 4 < 2; });
  CHECK(has_layout(two_of_four, {}, Layout::two_of_four));
  CHECK_FALSE(has_layout(two_of_four, {Arithmetic{.dtype = DType::f32}}, Layout::two_of_four));
  const Mask one_too_many = mask_where(
      shape, [](i64 row, i64 col) { return (row + col) % 4 < 2 || (row == 500 && col == 1002); });
  CHECK_FALSE(has_layout(one_too_many, {}, Layout::two_of_four));
  CHECK_FALSE(has_layout(patterns::uniform(shape, {4, 4}, 0.9), {}, Layout::bitmap));
  CHECK_FALSE(has_layout(patterns::uniform(shape, {8, 8}, 0.5), {}, Layout::bitmap));

  const SimulatedDevice device;
  for (const auto& [mask, layout] :
       {std::pair(two_of_four, Layout::two_of_four), std::pair(one_too_many, Layout::bitmap)}) {
    const Problem problem{std::make_shared<Linear>(mask, LinearParameters{}), 1};
    const Config config = fallback_config(all_candidates(problem, device.target()), layout);
    CHECK(product_error(device, linear_of(problem), compile(device, problem, config, Binding::live),
                        2) == kNoError);
  }
}

TEST_CASE("a bitmap's runs lie in banks, unless that would take too much room",
          "[generator][fine]") {
  const bool has_one_row = GENERATE(false, true);
  Random random(0);
  Bytes tile(2 * kFineSide * kFineSide);
  i64 nonzeros = 0;
  for (i64 i = 0; i < kFineSide * kFineSide; ++i) {
    if (has_one_row ? i >= kFineSide : random.below(2) == 0) continue;
    store_element(DType::bf16, tile.data(), i, 1);
    ++nonzeros;
  }
  const Bytes packed = pack_fine(tile, Layout::bitmap, nonzeros);
  const i64 start = packed.at(0) * BitmapTile::kUnit;
  CHECK(packed.at(start + BitmapTile::kStarts) % 2 == (has_one_row ? 1 : 0));
}

TEST_CASE_METHOD(Fixture, "packing keeps every weight, or refuses", "[generator][fine]") {
  // A smaller bitmap gains too little to be chosen.
  constexpr i64 kRows = 4096;
  constexpr i64 kCols = 8192;
  const bool two_of_four = GENERATE(true, false);
  const LinearLayer layer = library().linear(
      patterns::uniform({kRows, kCols}, {64, 64}, 1),
      {.batches = {1}, .two_of_four = two_of_four, .nonzero_percent = two_of_four ? 0 : 50});
  REQUIRE(layer.kernels().front().layout == (two_of_four ? "two_of_four" : "bitmap"));
  CHECK(layer.weights_bytes() < 0.63 * 2 * kRows * kCols);
  // The bitmap's tiles are all full or empty.
  std::vector<float> w(kRows * kCols, -0.0F);
  for (i64 i = 0; i < std::ssize(w); ++i) {
    if (two_of_four ? i % 4 >= 2 : i < std::ssize(w) / 2) w[i] = i % 2 == 0 ? 2 : -1;
  }
  const Values values{w.data(), DType::f32, {kRows, kCols}};
  const Memory x = device->allocate(2 * kCols);
  const Memory y = device->allocate(2 * kRows);
  for (i64 i = 0; i < kCols; ++i) store_element(DType::bf16, x.get(), i, 1);
  layer.run({.x = x.get(), .weights = layer.pack(values), .y = y.get(), .batch = 1});
  CHECK(load_element(DType::bf16, y.get(), 0) == (two_of_four ? 2048 : 4096));
  CHECK(load_element(DType::bf16, y.get(), kRows - 1) == (two_of_four ? 2048 : 0));

  w[4000 * kCols + 9] = 1;
  CHECK_REFUSED(layer.pack(values),
                two_of_four ? "row 4000 has more than two non-zeros in the columns 8 to 11"
                            : "raise it to 51");
}

TEST_CASE("promises leave other keys alone, and need packed weights", "[generator][fine]") {
  const Mask mask = patterns::uniform({64, 64}, {64, 64}, 1);
  CHECK(Linear(mask, {}).parameters() == R"({"dtype":"bf16"})");
  CHECK(Linear(mask, {ZeroPattern{.two_of_four = true}}).parameters() ==
        R"({"dtype":"bf16","two_of_four":true})");
  CHECK_THROWS_AS(Linear(mask, {WeightFormat{.live = true}, ZeroPattern{.two_of_four = true}}),
                  InputError);
  CHECK_THROWS_AS(Linear(mask, {ZeroPattern{.nonzero_percent = 101}}), InputError);
}

}  // namespace maskforge::test
