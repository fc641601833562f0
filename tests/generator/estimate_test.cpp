#include "generator/cuda/estimate.h"

#include "maskforge/patterns.h"
#include "support/catch.h"
#include "support/problems.h"

namespace maskforge::test {
namespace {

const Target kHopper = generic_target("sm_90a");

double estimate_us(const Mask& mask, const LinearParameters& options, i64 batch,
                   const Config& config) {
  const Candidates all = all_candidates({std::make_shared<Linear>(mask, options), batch}, kHopper);
  const auto found = std::ranges::find(all, config, &Candidate::config);
  REQUIRE(found != all.end());
  return found->estimate_us;
}

// Of every `period` block rows, the first is full and the others are empty.
Mask full_rows(Shape shape, i64 block, i64 period) {
  std::vector<i64> row_start{0};
  std::vector<i32> columns;
  for (i64 row = 0; row < shape.rows / block; ++row) {
    for (i32 col = 0; row % period == 0 && col < shape.cols / block; ++col) columns.push_back(col);
    row_start.push_back(std::ssize(columns));
  }
  return {shape, {block, block}, row_start, columns};
}

}  // namespace

TEST_CASE("gather's estimate follows its busiest warp", "[generator]") {
  const Config config =
      Config::from_json(R"({"cluster":1,"ctas_per_sm":1,"family":"gather","fill":1,"layout":"bsr",)"
                        R"("stages":4,"strips":2,"tokens":64,"warpgroups":2})");
  // Both give each CTA as many blocks and panels, but in the second one warp of eight has them all.
  const Shape shape{2048, 3072};
  CHECK(estimate_us(full_rows(shape, 16, 8), {}, 1024, config) >
        2 * estimate_us(patterns::equal_rows(shape, {16, 16}, 0.125), {}, 1024, config));
}

TEST_CASE("a cluster more than the GPCs hold costs a second wave", "[generator]") {
  const Config config = Config::from_json(
      R"({"balanced":0,"family":"mixed","layout":"bsr","split":6,"tokens":64,"warpgroups":2})");
  const auto with_clusters = [&](i64 clusters) {
    return estimate_us(patterns::uniform({128 * clusters, 6144}, {64, 64}, 1),
                       {WeightFormat{.quantization = Quantization::int4, .group = 128}}, 64,
                       config);
  };
  const i64 held = rates::reached_processors(kHopper.processors, 6) / 6;
  REQUIRE(6 * (held + 1) <= kHopper.processors);
  CHECK(with_clusters(held) < 1.05 * with_clusters(held - 1));
  CHECK(with_clusters(held + 1) > 1.5 * with_clusters(held));
}

TEST_CASE("stream loads ahead where that pays, and its other configs have no such knob",
          "[generator]") {
  const Config plain =
      Config::from_json(R"({"cluster":1,"ctas_per_sm":1,"depth":2,"family":"stream",)"
                        R"("layout":"bsr","slices":8,"tile_rows":64,"tokens":8})");
  const Config ahead = Config(plain).set("ahead", 1);
  const auto gain = [&](i64 batch, bool zero_points) {
    const Mask mask = patterns::uniform({8192, 6144}, {64, 64}, 1);
    const LinearParameters int4{
        WeightFormat{.quantization = Quantization::int4, .group = 128, .zero_points = zero_points}};
    return estimate_us(mask, int4, batch, plain) / estimate_us(mask, int4, batch, ahead);
  };
  CHECK(gain(1, true) < 1);
  CHECK(gain(8, true) > 1);
  // Without zero points, the unpacking is too short to hide even one token's wait.
  CHECK(gain(1, false) > 1);
  CHECK(gain(8, false) > 1);
  CHECK(distance(plain, ahead) == 1);
  CHECK(distance(ahead, plain) == 1);
}

}  // namespace maskforge::test
