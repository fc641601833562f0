#include <cmath>
#include <numeric>

#include "base/dtype.h"
#include "cpu/programs.h"
#include "maskforge/patterns.h"
#include "problem/ops/training.h"
#include "problem/reference/linear_reference.h"
#include "runtime/cpu/device.h"
#include "support/catch.h"

namespace maskforge::test {
namespace {

// Y for weights that are the identity, so that each input meets the epilogue as it is.
Bytes through_identity(const LinearParameters& options, const std::string& arch, const Bytes& x,
                       const Bytes& residual = {}) {
  std::vector<i64> starts(17);
  std::iota(starts.begin(), starts.end(), 0);
  const Mask diagonal({16, 16}, {1, 1}, starts, {starts.begin(), starts.end() - 1});
  const Program program =
      best_program("dot", {std::make_shared<Linear>(diagonal, options), 1}, cramped(arch));
  Bytes ones(16 * size_of(options.dtype));
  for (i64 i = 0; i < 16; ++i) store_element(options.dtype, ones.data(), i, 1);
  Bytes y(x.size());
  const std::shared_ptr<Device> device = open_device("cpu");
  const Memory workspace = device->allocate(program.plan.workspace_bytes);
  device->load(program)->launch(
      {.buffers = {x.data(), ones.data(), nullptr, residual.data(), y.data()},
       .scalars = {std::ssize(x) / std::ssize(ones), 16, 16, 16},
       .workspace = workspace.get()},
      nullptr);
  return y;
}

}  // namespace

TEST_CASE("each CPU family matches the reference, and stays inside its operands", "[cpu]") {
  const std::string family =
      GENERATE(from_range(families_taking(draw_linear, cramped("x86-64-v3"))));
  const std::shared_ptr<Device> device = open_device("cpu");
  const auto draw = [](Random& random) {
    return Problem{random_operation(random), pick<i64>(random, {1, 16, 16, 256})};
  };
  for (int seed = 0; seed < 100; ++seed) {
    Random random(seed);
    const Target target = random_target(random);
    const Problem problem = draw_for(family, draw, target, random);
    const Linear* const operation = &linear_of(problem);
    const Config config = random_config(family, problem, target, random);
    const Binding binding = pick(random, {Binding::baked, Binding::live});
    CAPTURE(seed, describe(*operation), target.arch, config.to_json());
    const Program program = program_for(problem, target, config, binding);
    const auto executable = device->load(program);
    for (const i64 batch : {i64{1}, 1 + random.below(260)}) {
      CHECK(fenced_error(*executable, program.plan, operation->test_case(batch), batch > 1) ==
            kNoError);
    }
    CHECK(product_error(*device, *operation, program, 67,
                        {.offset = 1, .padding = 3, .residual_in_y = seed % 2 == 0}) == kNoError);
  }
}

TEST_CASE("masked loads of a block's odd rows stay inside the operands", "[cpu]") {
  const DType dtype = GENERATE(DType::bf16, DType::f32, DType::f64);
  const i64 side = GENERATE(3, 7, 11, 23);
  CAPTURE(dtype, side);
  const auto operation =
      std::make_shared<Linear>(patterns::uniform({4 * side, 4 * side}, {side, side}, 1),
                               LinearParameters{Arithmetic{.dtype = dtype}});
  const Program program = best_program("dot", {operation, 1}, cramped("x86-64-v4"));
  REQUIRE(program.plan.kernels().at(0)->source.find("masked.load") != std::string::npos);
  const auto executable = open_device("cpu")->load(program);
  for (const bool at_end : {false, true}) {
    CHECK(fenced_error(*executable, program.plan, operation->test_case(1), at_end) == kNoError);
  }
}

TEST_CASE("rows of Y that are pages apart are right, written directly or not", "[cpu]") {
  const DType dtype = GENERATE(DType::bf16, DType::f32, DType::f64);
  const auto operation = std::make_shared<Linear>(
      patterns::uniform({2048, 24}, {4, 4}, 0.3),
      LinearParameters{Arithmetic{.dtype = dtype},
                       Epilogue{.bias = true, .activation = Activation::relu, .residual = true}});
  const Problem problem{operation, 64};
  const Target target = cramped(GENERATE("x86-64-v3", "x86-64-v4"));
  const std::vector<Candidate> candidates = all_candidates(problem, target);
  for (const int direct : {0, 1}) {
    CAPTURE(dtype, target.arch, direct);
    const auto found = std::ranges::find_if(candidates, [&](const Candidate& each) {
      return each.config.layout == Layout::bsr && each.config.number("direct") == direct;
    });
    REQUIRE(found != candidates.end());
    const Program program = program_for(problem, target, found->config, Binding::baked);
    CHECK(fenced_error(*open_device("cpu")->load(program), program.plan, operation->test_case(70),
                       true) == kNoError);
  }
}

TEST_CASE("the guess for a dense matrix reads at most eight rows at once", "[cpu]") {
  const auto operation =
      std::make_shared<Linear>(patterns::uniform({768, 3072}, {32, 32}, 0.1),
                               LinearParameters{Arithmetic{.dtype = DType::f32}});
  const std::vector<Candidate> candidates = all_candidates(
      {operation, GENERATE(1, 256)}, generic_target(GENERATE("x86-64-v3", "x86-64-v4")));
  const auto dense = std::ranges::find_if(
      candidates, [](const Candidate& each) { return each.config.layout == Layout::dense; });
  REQUIRE(dense != candidates.end());
  CHECK(dense->config.number("rows") <= 8);
}

TEST_CASE("every architecture's best guesses compile", "[cpu]") {
  for (const std::string& arch : cpu::host_target().arch == "aarch64"
                                     ? runnable_architectures()
                                     : std::vector<std::string>{"x86-64-v2", "x86-64-v4"}) {
    const Target target = generic_target(arch);
    const auto operation =
        std::make_shared<Linear>(patterns::uniform({300, 300}, {10, 10}, 0.2),
                                 LinearParameters{Arithmetic{.dtype = DType::f16}});
    for (const i64 batch : {1, 256}) {
      const Problem problem{operation, batch};
      const Plan plan =
          make_plan(problem, target, all_candidates(problem, target).at(0).config, Binding::baked);
      const Bytes object = compiler_for(target).compile(*plan.kernels().at(0), arch).code;
      CHECK(text_of(object).starts_with("\177ELF"));
    }
  }
}

TEST_CASE("the size of a CPU kernel's code is bounded, whatever the mask", "[cpu]") {
  const Shape block = GENERATE(Shape{1, 1}, Shape{31, 31}, Shape{509, 509}, Shape{64, 2048});
  const auto operation = std::make_shared<Linear>(
      patterns::uniform({1021, 2053}, block, 0.5),
      LinearParameters{Arithmetic{.dtype = DType::f16}, Epilogue{.activation = Activation::gelu},
                       Resources{.threads = 1}});
  const Target target = generic_target("x86-64-v4");
  Random random(1);
  const auto gradient =
      live_operation(Pass::weight_gradient, operation->mask(), {Arithmetic{DType::f16}});
  for (const Problem& problem : {Problem{operation, 4096}, {operation, 4}, {gradient, 4096}}) {
    const std::vector<Config> best = best_configs(problem, target);
    for (std::size_t i = 0; i < 4 * best.size(); ++i) {
      const Config config = random_config(best[i / 4].family, problem, target, random);
      const Plan plan = make_plan(problem, target, config, Binding::live);
      CAPTURE(config.to_json());
      CHECK(std::ranges::count(plan.kernels().at(0)->source, '\n') < 12000);
    }
  }
}

TEST_CASE("on the CPU, a NaN in one token reaches no other", "[cpu]") {
  const std::string family =
      GENERATE(from_range(families_taking(draw_linear, cramped("x86-64-v3"))));
  const std::shared_ptr<Device> device = open_device("cpu");
  const auto operation = std::make_shared<Linear>(
      patterns::uniform({50, 45}, {10, 10}, 1),
      LinearParameters{Epilogue{.activation = GENERATE(Activation::relu, Activation::gelu)}});
  const Program program = best_program(family, {operation, 16}, device->target());
  PlacedProduct product(*device, *operation, 43);
  Call call = product.call(Layout::bsr);
  const Memory workspace = device->allocate(program.plan.workspace_bytes);
  call.workspace = workspace.get();
  store_element(DType::bf16, const_cast<void*>(call.buffers[Linear::kX]), 37 * 45, NAN);
  device->load(program)->launch(call, nullptr);
  int misplaced = 0;
  for (i64 i = 0; i < 43 * 50; ++i) {
    misplaced +=
        std::isnan(load_element(DType::bf16, call.buffers[Linear::kY], i)) != (i / 50 == 37);
  }
  CAPTURE(family);
  CHECK(misplaced == 0);
}

TEST_CASE("on the CPU, indices hold past 65535 rows, columns and blocks", "[cpu]") {
  const std::string family =
      GENERATE(from_range(families_taking(draw_linear, cramped("x86-64-v3"))));
  const Shape shape = GENERATE(Shape{70000, 6}, Shape{6, 70000});
  const std::shared_ptr<Device> device = open_device("cpu");
  const auto operation = std::make_shared<Linear>(
      patterns::uniform(shape, {1, 1}, 0.3), LinearParameters{Arithmetic{.dtype = DType::f32}});
  const Program program = best_program(family, {operation, 16}, device->target());
  CHECK(product_error(*device, *operation, program, 3) == kNoError);
}

TEST_CASE("every 16-bit value is read, and a sum rounded, as on the host", "[cpu]") {
  const DType dtype = GENERATE(DType::f16, DType::bf16);
  const std::string arch = GENERATE("x86-64", "x86-64-v3");
  std::vector<std::uint16_t> all(1 << 16);
  std::iota(all.begin(), all.end(), 0);
  const Bytes x(bytes_of(all).begin(), bytes_of(all).end());
  // Addends of a similar size, so that sums need rounding, tie, and overflow.
  Random random(1);
  for (std::uint16_t& bits : all) bits ^= random.below(0x1000);
  const Bytes residual(bytes_of(all).begin(), bytes_of(all).end());
  const Bytes y =
      through_identity({Arithmetic{.dtype = dtype}, Epilogue{.residual = true}}, arch, x, residual);
  int wrong = 0;
  for (i64 i = 0; i < std::ssize(all); ++i) {
    const float sum = static_cast<float>(load_element(dtype, x.data(), i)) +
                      static_cast<float>(load_element(dtype, residual.data(), i));
    std::uint16_t rounded = 0;
    store_element(dtype, &rounded, 0, sum);
    const double got = load_element(dtype, y.data(), i);
    wrong += std::isnan(sum) ? !std::isnan(got) : got != load_element(dtype, &rounded, 0);
  }
  CAPTURE(name_of(dtype), arch);
  CHECK(wrong == 0);
}

TEST_CASE("activations on the CPU are within 3 units in the last place of their input", "[cpu]") {
  const DType dtype = GENERATE(DType::f32, DType::f64);
  const Activation activation = GENERATE(Activation::gelu, Activation::gelu_tanh, Activation::silu);
  const std::string arch = GENERATE("x86-64", "x86-64-v3");
  constexpr i64 kCount = 1 << 15;
  Bytes x(kCount * size_of(dtype));
  Random random(1);
  for (i64 i = 0; i < kCount; ++i) {
    store_element(dtype, x.data(), i,
                  random.symmetric() * pick(random, {1e-9, 1., 8., 999., 1e30}));
  }
  const Bytes y =
      through_identity({Arithmetic{.dtype = dtype}, Epilogue{.activation = activation}}, arch, x);
  double worst = 0;
  for (i64 i = 0; i < kCount; ++i) {
    const double z = load_element(dtype, x.data(), i);
    const double error = std::abs((load_element(dtype, y.data(), i) - activate(activation, z)) / z);
    worst = std::isnan(error) ? HUGE_VAL : std::max(worst, error);
  }
  CAPTURE(name_of(dtype), name_of(activation), arch);
  CHECK(worst / (2 * unit_roundoff(dtype)) <= 3);
}

}  // namespace maskforge::test
