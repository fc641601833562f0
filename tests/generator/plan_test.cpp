#include <numeric>
#include <set>

#include "generator/cuda/linear/panel/grouping.h"
#include "generator/cuda/linear/panel/schedule.h"
#include "maskforge/patterns.h"
#include "support/catch.h"
#include "support/problems.h"

namespace maskforge::test {
namespace {

const Target kHopper = generic_target("sm_90a");

Problem problem_of(const Mask& mask, i64 batch, DType dtype = DType::bf16) {
  return {std::make_shared<Linear>(mask, LinearParameters{Arithmetic{.dtype = dtype}}), batch};
}

std::string source_of(const Problem& problem, const Config& config, Binding binding) {
  return make_plan(problem, kHopper, config, binding).kernels().at(0)->source;
}

std::string strip_source(i64 rows, double density, i64 batch, int resident = 1) {
  Config config =
      Config::from_json(R"({"cluster":1,"ctas_per_sm":1,"depth":1,"family":"strip","layout":"bsr",)"
                        R"("tile_rows":64,"tokens":64,"transposed":0,"warpgroups":1})");
  return source_of(problem_of(patterns::uniform({rows, 4096}, {64, 64}, density), batch),
                   config.set("resident", resident), Binding::baked);
}

}  // namespace

TEST_CASE("group_m is only two where X outweighs W", "[generator]") {
  CHECK_THAT(strip_source(4096, 0.5, 1024), Catch::Contains(".group_m = 8;"));
  CHECK_THAT(strip_source(512, 0.5, 1024), Catch::Contains(".group_m = 2;"));
  CHECK_THAT(strip_source(512, 0.5, 64), Catch::Contains(".group_m = 1;"));
}

TEST_CASE("a strip delays the next kernel only if lone CTAs share a large W", "[generator]") {
  const auto delays = Catch::Contains(".delays_next = true");
  CHECK_THAT(strip_source(4096, 0.5, 256), delays);
  CHECK_THAT(strip_source(4096, 0.1, 256), !delays);
  CHECK_THAT(strip_source(4096, 0.5, 64), !delays);
  CHECK_THAT(strip_source(4096, 0.5, 256, 2), !delays);
}

TEST_CASE("no valid problem is refused, and each layout has a kernel for any call", "[generator]") {
  const int seed = GENERATE(range(0, 40));
  Random random(seed);
  const auto operation = random_linear(seed % 2 == 0, random);
  const Target target =
      generic_target(pick<const char*>(random, {"sm_75", "sm_86", "sm_90a", "sm_120"}));
  const Problem problem{operation, i64{1} << random.below(21)};
  CAPTURE(seed, describe(*operation), target.arch, problem.batch);
  const std::vector<Candidate> candidates = all_candidates(problem, target);
  CHECK(std::ranges::all_of(candidates, [](const Candidate& each) {
    return each.estimate_us > 0 && each.estimate_us < 1e12;
  }));
  for (const Layout layout : operation->layouts()) {
    CHECK(make_plan(problem, target, fallback_config(candidates, layout), Binding::live)
              .requirements.empty());
  }
}

TEST_CASE("cuBLASLt is offered only where it rounds once", "[generator]") {
  const auto is_offered = [](const LinearParameters& options) {
    const Problem problem{
        std::make_shared<Linear>(patterns::uniform({128, 97}, {4, 8}, 0.2), options), 64};
    return std::ranges::any_of(
        all_candidates(problem, generic_target("sm_90a")),
        [](const Candidate& each) { return each.config.family == "cublas"; });
  };
  CHECK(is_offered({Arithmetic{DType::bf16}, Epilogue{.activation = Activation::relu}}));
  CHECK(
      is_offered({Arithmetic{DType::f32}, Epilogue{.bias = true, .activation = Activation::gelu}}));
  CHECK_FALSE(is_offered({Arithmetic{DType::bf16}, Epilogue{.bias = true}}));
  CHECK_FALSE(is_offered({Arithmetic{DType::f16}, Epilogue{.activation = Activation::silu}}));
  CHECK_FALSE(is_offered({Arithmetic{DType::f16}, Epilogue{.residual = true}}));
  CHECK_FALSE(is_offered(
      {Arithmetic{DType::f32}, Epilogue{.activation = Activation::relu, .residual = true}}));
}

TEST_CASE("a baked source holds the mask, and a live one does not", "[generator]") {
  const Problem first = problem_of(patterns::uniform({512, 256}, {32, 32}, 0.3, 1), 256);
  const Problem second = problem_of(patterns::uniform({1024, 512}, {32, 32}, 0.2, 2), 256);
  const Config config = GENERATE_REF(from_range(best_configs(first, kHopper)));
  CAPTURE(config.to_json());
  CHECK(source_of(first, config, Binding::baked) == source_of(first, config, Binding::baked));
  CHECK(source_of(first, config, Binding::baked) != source_of(second, config, Binding::baked));
  CHECK(make_plan(first, kHopper, config, Binding::baked).tables.empty());
  CHECK(source_of(first, config, Binding::live) == source_of(second, config, Binding::live));
}

TEST_CASE("neighbouring CTAs share a work item, and long and short ones alternate", "[generator]") {
  // Its rows store one to four blocks.
  const Problem problem = problem_of(patterns::causal({256, 256}, {64, 64}), 256);
  const std::vector<Candidate> candidates = all_candidates(problem, kHopper);
  const auto found = std::ranges::find_if(candidates, [](const Candidate& each) {
    const Config& c = each.config;
    return c.family == "strip" && c.layout == Layout::bsr && c.number("tokens") == 64 &&
           c.number("cluster") == 1;
  });
  REQUIRE(found != candidates.end());
  const Plan plan = make_plan(problem, kHopper, found->config, Binding::live);
  const auto& grid = plan.kernels().at(0)->grid;
  CHECK(grid[0].in({.scalars = {256}}) == 4 * 4);
  CHECK(grid[1].in({.scalars = {256}}) == 1);
  CHECK(grid[1].in({.scalars = {257}}) == 2);
  const std::vector<u32>& items = plan.tables.at(0);
  CHECK(std::vector{items.at(1), items.at(5), items.at(9), items.at(13)} ==
        std::vector<u32>{4, 1, 3, 2});
}

TEST_CASE("tables too large to compile quickly are passed at launch", "[generator]") {
  const Problem problem = problem_of(patterns::uniform({40000, 400}, {1, 1}, 0.01), 16, DType::f32);
  const Plan plan =
      make_plan(problem, kHopper, best_config("fma", problem, kHopper), Binding::baked);
  REQUIRE(plan.tables.size() == 1);
  CHECK(plan.tables[0].size() == 160000);
}

TEST_CASE("a plan survives being stored", "[generator]") {
  const std::string family = GENERATE(from_range(families_taking(draw_linear, kHopper)));
  Random random(3);
  const Problem problem = draw_for(family, draw_linear, kHopper, random);
  const Plan plan =
      make_plan(problem, kHopper, random_config(family, problem, kHopper, random), Binding::live);
  const Bytes stored = encode_plan(plan);
  const Plan loaded = decode_plan(stored);
  CHECK(loaded.config == plan.config);
  CHECK(loaded.tables == plan.tables);
  CHECK(encode_plan(loaded) == stored);
  CHECK_CONTAINS(error_of<Error>([&] { decode_plan(ByteView(stored).first(stored.size() / 2)); }),
                 "damaged");
}

TEST_CASE("a config's JSON is canonical", "[generator]") {
  Config config{"panel", Layout::bsr16, {}};
  config.set("tokens", 128).set("feed", "shared");
  CHECK(config.to_json() == R"({"family":"panel","feed":"shared","layout":"bsr16","tokens":128})");
  CHECK(Config::from_json(
            R"({ "tokens": 128, "layout": "bsr16", "feed": "shared", "family": "panel" })") ==
        config);
  CHECK_REFUSED(Config::from_json("[1]"), "bad config");
  CHECK_REFUSED(Config::from_json(R"({"family": "fma", "layout": "csr"})"),
                "unknown weight layout 'csr'");
}

TEST_CASE("rows that share columns end up in one group", "[generator]") {
  // Row r stores the eight columns from 8 (r mod 4), so neighbours share nothing.
  std::vector<i64> row_start{0};
  std::vector<i32> columns;
  for (i32 i = 0; i < 16 * 8; ++i) {
    columns.push_back(i % 32);
    if (i % 8 == 7) row_start.push_back(i + 1);
  }
  const Tiling tiling(Mask({16 * 32, 32 * 32}, {32, 32}, row_start, columns), {32, 32});
  kernels::PanelConfig config{};
  config.tile_rows = config.tile_cols = config.panel_cols = 32;
  config.group = 4;
  for (const RowGroup& group :
       group_rows({tiling, config, 16 * 32}, config, {.panel = 10, .tile = 1, .output = 1}, 4)) {
    REQUIRE(group.rows.size() == 4);
    for (const i64 row : group.rows) CHECK(row % 4 == group.rows[0] % 4);
  }
}

TEST_CASE("a schedule deals each job once for each tile, in order and in balance", "[generator]") {
  const int seed = GENERATE(range(0, 10));
  Random random(seed);
  std::vector<double> costs(20 + random.below(30));
  for (double& cost : costs) cost = 2 + random.symmetric();
  std::set<std::pair<i64, i64>> dealt;
  std::vector<double> loads;
  std::vector<Assignment> work;
  for (i64 i = 0; i < 16 * std::ssize(costs); ++i)
    work.push_back({i / std::ssize(costs), i % std::ssize(costs)});
  for (const auto& list : schedule(work, costs, 33)) {
    CHECK(std::ranges::is_sorted(list, {}, &Assignment::token_tile));
    loads.push_back(0);
    for (const Assignment& each : list) {
      loads.back() += costs.at(each.job);
      dealt.emplace(each.token_tile, each.job);
    }
  }
  CAPTURE(seed);
  CHECK(dealt.size() == 16 * costs.size());
  CHECK(std::accumulate(loads.begin(), loads.end(), 0.0) <
        16.001 * std::accumulate(costs.begin(), costs.end(), 0.0));
  CHECK(std::ranges::max(loads) < 1.05 * std::ranges::min(loads));
}

}  // namespace maskforge::test
