#include <cmath>
#include <set>

#include "base/dtype.h"
#include "maskforge/patterns.h"
#include "support/catch.h"
#include "support/training.h"
#include "tuner/bench.h"
#include "tuner/builder.h"

namespace maskforge::test {
namespace {

struct Case {
  int seed;
  Problem problem;
  std::future<Program> program;
};

// Each family's best guess in plain BSR.
std::vector<Program> best_programs(const Device& device, const Problem& problem) {
  std::vector<Program> programs;
  for (const Config& config : best_configs(problem, device.target()))
    programs.push_back(compile(device, problem, config, Binding::baked));
  return programs;
}

// Each launch reads what the one before wrote, and overwrites what that one read.
void check_chaining(const Device& device, const Linear& operation, const Program& program,
                    i64 batch) {
  const auto executable = device.load(program);
  const auto result = [&](bool chained) {
    PlacedProduct product(device, operation, batch);
    Call call = product.call(Layout::bsr);
    call.chained = chained;
    for (int i = 0; i < 21; ++i) {
      executable->launch(call, nullptr);
      std::swap(call.buffers[Linear::kX], call.buffers[Linear::kY]);
    }
    return product.output();
  };
  CHECK((result(true) == result(false)));
}

int threads() { return static_cast<int>(std::thread::hardware_concurrency()); }

void check_family(const Device& device, const std::string& family) {
  Builder builder(device.target(), device.compiler(), threads());
  std::vector<Case> cases;
  for (int seed = 0; seed < (family == "panel" || family == "strip" ? 120 : 40); ++seed) {
    Random random(seed);
    const Problem problem = draw_for(family, draw_linear, device.target(), random);
    const Config config = random_config(family, problem, device.target(), random);
    const Binding binding = pick(random, {Binding::baked, Binding::baked, Binding::live});
    cases.push_back({seed, problem, builder.build(problem, config, binding)});
  }
  for (Case& each : cases) {
    const Program program = each.program.get();
    const Linear& operation = linear_of(each.problem);
    CAPTURE(each.seed, describe(operation), each.problem.batch, program.plan.config.to_json());
    for (const i64 batch : {1, 67, 257, 1500}) {
      const Placement placement{
          .offset = family == "cublas" && !operation.options().bias ? batch % 2 : 0,
          .padding = batch == 67 ? 8 : 0,
          .residual_in_y = batch == 257};
      CAPTURE(batch);
      CHECK(product_error(device, operation, program, batch, placement) == kNoError);
    }
  }
}

void check_live_family(const Device& device, const std::string& family, Pass pass) {
  Builder builder(device.target(), device.compiler(), threads());
  std::vector<std::tuple<LiveCase, Problem, std::future<Program>>> cases;
  for (int seed = 0; seed < (pass == Pass::forward ? 10 : 30); ++seed) {
    Random random(seed);
    const LiveCase masks = random_live_case(family, pass, device.target(), random);
    const Problem problem = masks.problem();
    const Config config = random_config(family, problem, device.target(), random);
    cases.emplace_back(masks, problem, builder.build(problem, config, Binding::live));
  }
  for (auto& each : cases) {
    const Program program = std::get<2>(each).get();
    CAPTURE(std::get<0>(each).description, program.plan.config.to_json());
    CHECK(live_error(device, std::get<0>(each), std::get<1>(each), program,
                     std::array<i64, 3>{1, 67, 1500}) == kNoError);
  }
}

}  // namespace

TEST_CASE("every family matches the reference, at any batch", "[gpu][sanitize]") {
  const std::shared_ptr<Device> device = open_device("cuda");
  const std::string family =
      GENERATE_REF(from_range(families_taking(draw_linear, device->target())));
  DYNAMIC_SECTION(family) { check_family(*device, family); }
}

TEST_CASE("every live family matches the reference, under two masks", "[gpu][sanitize]") {
  const std::shared_ptr<Device> device = open_device("cuda");
  const auto kind = GENERATE_REF(from_range(live_families(device->target())));
  DYNAMIC_SECTION(kind.first) { check_live_family(*device, kind.first, kind.second); }
}

TEST_CASE("a NaN in one token reaches no other", "[gpu]") {
  const std::shared_ptr<Device> device = open_device("cuda");
  const auto operation =
      std::make_shared<Linear>(patterns::uniform({64, 136}, {16, 16}, 1),
                               LinearParameters{Epilogue{.activation = Activation::relu}});
  const Program program = GENERATE_REF(from_range(best_programs(*device, {operation, 128})));
  PlacedProduct product(*device, *operation, 100);
  const Call call = product.call(Layout::bsr);
  device->fill(static_cast<char*>(const_cast<void*>(call.buffers[Linear::kX])) + 37 * 136 * 2, 0xff,
               2);
  const auto executable = device->load(program);
  executable->launch(call, nullptr);
  device->synchronize();
  Bytes y(100 * 64 * 2);
  device->copy(y.data(), call.buffers[Linear::kY], std::ssize(y));
  int misplaced = 0;
  for (i64 i = 0; i < 100 * 64; ++i)
    misplaced += std::isnan(load_element(DType::bf16, y.data(), i)) != (i / 64 == 37);
  CAPTURE(program.plan.config.to_json());
  CHECK(misplaced == 0);
}

TEST_CASE("chained launches give the bits of plain ones", "[gpu]") {
  const std::shared_ptr<Device> device = open_device("cuda");
  const i64 batch = GENERATE(16, 256);
  const auto operation =
      std::make_shared<Linear>(patterns::uniform({4096, 4096}, {16, 16}, 0.2), LinearParameters{});
  for (const Program& program : best_programs(*device, {operation, 256})) {
    CAPTURE(program.plan.config.to_json(), batch);
    check_chaining(*device, *operation, program, batch);
  }
}

TEST_CASE("a strip that delays the next kernel chains too", "[gpu][sanitize]") {
  const std::shared_ptr<Device> device = open_device("cuda");
  if (device->target().arch != "sm_90a") return;
  const bool residual = GENERATE(false, true);  // which stages the sums
  const auto operation = std::make_shared<Linear>(patterns::uniform({4096, 4096}, {64, 64}, 0.2),
                                                  LinearParameters{Epilogue{.residual = residual}});
  const Config config = Config::from_json(
      R"({"cluster":1,"ctas_per_sm":1,"depth":1,"family":"strip","layout":"bsr","resident":1,)"
      R"("tile_rows":64,"tokens":128,"transposed":0,"warpgroups":1})");
  const Program program = compile(*device, {operation, 256}, config, Binding::baked);
  REQUIRE_THAT(program.plan.kernels().at(0)->source, Catch::Contains(".delays_next = true"));
  CHECK(product_error(*device, *operation, program, 256) == kNoError);
  check_chaining(*device, *operation, program, 256);
}

TEST_CASE("indices hold past 32767 block rows and 65535 tiles of tokens", "[gpu]") {
  const std::shared_ptr<Device> device = open_device("cuda");
  const auto tall = std::make_shared<Linear>(patterns::uniform({16 * 40000, 64}, {16, 16}, 0.3),
                                             LinearParameters{});
  for (const Program& program : best_programs(*device, {tall, 64})) {
    CAPTURE(program.plan.config.to_json());
    CHECK(product_error(*device, *tall, program, 3) == kNoError);
  }
  const auto small =
      std::make_shared<Linear>(patterns::uniform({16, 16}, {16, 16}, 1), LinearParameters{});
  // Each family with the smallest tiles that it has.
  std::set<std::string> seen;
  for (const i64 tuned : {1, 64}) {
    for (const Program& program : best_programs(*device, {small, tuned})) {
      if (!seen.insert(program.plan.config.family).second) continue;
      CAPTURE(program.plan.config.to_json());
      CHECK(product_error(*device, *small, program, 1'100'000) == kNoError);
    }
  }
}

TEST_CASE("indices hold past 2^31 elements of X and of Y", "[gpu]") {
  const std::shared_ptr<Device> device = open_device("cuda");
  const auto operation =
      std::make_shared<Linear>(patterns::uniform({4096, 4096}, {16, 16}, 0.02), LinearParameters{});
  const Problem problem{operation, (1 << 19) + 77};
  Bench bench(*device, problem);
  Bench::Staging staging;
  for (const Program& program : best_programs(*device, {operation, 4096})) {
    CAPTURE(program.plan.config.to_json());
    CHECK(bench.find_error(program.plan, *device->load(program), staging).value_or("") == kNoError);
  }
}

}  // namespace maskforge::test
