#include <cmath>

#include "base/dtype.h"
#include "cpu/programs.h"
#include "maskforge/library.h"
#include "maskforge/patterns.h"
#include "problem/ops/weight_gradient.h"
#include "support/catch.h"
#include "support/scratch.h"
#include "support/training.h"

namespace maskforge::test {
namespace {

Mask another_mask(const Mask& mask, Random& random) {
  return patterns::uniform(mask.shape(), mask.block(), pick(random, {0.0, 0.1, 0.5, 1.0}),
                           random.next());
}

// Calls `visit` with the place in the values, the row and the column of each stored element.
template <class Visit>
void for_stored(const Mask& mask, Visit visit) {
  const Shape block = mask.block();
  i64 at = 0;
  for (i64 block_row = 0; block_row < mask.grid().rows; ++block_row) {
    for (const i64 block_col : mask.columns(block_row)) {
      for (i64 i = 0; i < block.rows * block.cols; ++i, ++at) {
        const i64 row = block_row * block.rows + i / block.cols;
        const i64 col = block_col * block.cols + i % block.cols;
        if (row < mask.shape().rows && col < mask.shape().cols) visit(at, row, col);
      }
    }
  }
}

}  // namespace

TEST_CASE("a live CPU kernel is right under any mask and slots, and only its tables change",
          "[cpu]") {
  const auto kind = GENERATE(from_range(live_families(cramped("x86-64-v3"))));
  const std::string family = kind.first;
  const Pass pass = kind.second;
  const int seeds = pass == Pass::forward ? 25 : 50;
  const std::shared_ptr<Device> device = open_device("cpu");
  for (int seed = 0; seed < seeds; ++seed) {
    Random random(seed);
    const auto model = random_operation(random);
    const Mask first = model->mask();
    const Mask second = another_mask(first, random);
    const DType dtype = model->options().dtype;
    const LinearParameters options{
        Arithmetic{.dtype = dtype},
        Epilogue{.bias = model->options().bias,
                 .f32_gradient = size_of(dtype) == 2 && random.below(2) == 0}};
    const i64 capacity = std::max(first.blocks(), second.blocks());
    const Target target = random_target(random);
    const auto at_any_batch = [&](Random& own) {
      return Problem{live_operation(pass, first, options), pick<i64>(own, {4, 16, 256})};
    };
    const i64 tuned = draw_for(family, at_any_batch, target, random).batch;
    const auto problem = [&](const Mask& mask, i64 room) {
      const std::vector<i32> slots = random_slots(mask.blocks(), room, random);
      return Problem{live_operation(pass, mask, options, room, slots), tuned};
    };
    const Config config = random_config(family, problem(first, capacity), target, random);
    CAPTURE(name_of(pass), seed, describe(*model), canonical_json(options), target.arch,
            config.to_json());

    // The code comes from a layer with another capacity.
    const Program compiled =
        program_for(problem(first, first.blocks()), target, config, Binding::live);
    const Plan plan = make_plan(problem(first, capacity), target, config, Binding::live);
    CHECK((plan.kernels().at(0)->source == compiled.plan.kernels().at(0)->source));
    const auto executable = device->load({plan, compiled.binaries});
    for (const Mask& mask : {first, second}) {
      const Problem now = problem(mask, capacity);
      const Plan next = make_plan(now, target, config, Binding::live);
      CHECK(run_alike(plan, next));
      executable->replace_tables(next);
      CHECK(fenced_error(*executable, plan, now.operation->test_case(1 + random.below(150)),
                         true) == kNoError);
      CHECK(pass_error(*device, *now.operation, plan, *executable, 35,
                       {.offset = 1, .padding = 3}) == kNoError);
      const auto* const gradient = dynamic_cast<const WeightGradient*>(now.operation.get());
      if (gradient == nullptr) continue;
      CHECK(fenced_error(*executable, plan, gradient->test_case(0), false) == kNoError);
      CHECK(fenced_error(*executable, plan,
                         gradient->accumulating_test_case(pick<i64>(random, {0, 1, 67})),
                         false) == kNoError);
    }
  }
}

TEST_CASE("on the CPU, a NaN reaches only its own row and column of dW, and no padding", "[cpu]") {
  constexpr Shape kShape{25, 27};
  constexpr i64 kBatch = 5;
  const Mask mask = patterns::uniform(kShape, GENERATE(Shape{10, 10}, Shape{16, 16}), 1);
  const std::shared_ptr<Device> device = open_device("cpu");
  const Program program = best_program(
      "planes", {live_operation(Pass::weight_gradient, mask, {Arithmetic{DType::f32}}), kBatch},
      device->target());
  std::vector<float> x(kBatch * kShape.cols, 1);
  std::vector<float> dy(kBatch * kShape.rows, 1);
  x.back() = dy.back() = NAN;
  std::vector<float> dw(mask.blocks() * mask.block().rows * mask.block().cols, 7);
  const Memory workspace = device->allocate(program.plan.workspace_bytes);
  device->load(program)->launch(
      {{x.data(), dy.data(), dw.data()}, {kBatch, kShape.cols, kShape.rows, 0}, workspace.get()},
      nullptr);
  int wrong = 0;
  for_stored(mask, [&](i64 at, i64 row, i64 col) {
    const bool touched = row == kShape.rows - 1 || col == kShape.cols - 1;
    wrong += touched ? !std::isnan(dw[at]) : dw[at] != kBatch;
    dw[at] = 0;
  });
  CHECK(wrong == 0);
  CHECK(std::ranges::count(dw, 0) == std::ssize(dw));
}

TEST_CASE("a live layer on the CPU follows its mask through all three passes", "[cpu]") {
  const Scratch scratch;
  const std::shared_ptr<Device> device = open_device("cpu");
  const Library library({.database = scratch / "kernels.db", .device = "cpu"});
  const Mask first = patterns::uniform({150, 93}, GENERATE(Shape{4, 4}, Shape{32, 10}), 0.3);
  LiveLinear layer = library.live_linear(first, {.dtype = DType::f32,
                                                 .batches = {1, 64},
                                                 .capacity = first.grid().rows * first.grid().cols,
                                                 .threads = 3});
  Random random(1);
  for (const double density : {0.3, 1.0, 0.0, 0.05}) {
    const Mask mask = patterns::uniform(first.shape(), first.block(), density);
    const std::vector<i32> slots = random_slots(mask.blocks(), layer.capacity(), random);
    layer.set_mask(mask, slots);
    for (const Pass pass : kPasses) {
      const auto operation =
          live_operation(pass, mask, {Arithmetic{DType::f32}}, layer.capacity(), slots);
      for (const i64 batch : {0, 1, 300}) {
        CAPTURE(density, name_of(pass), batch);
        CHECK(pass_error(*device, *operation, layer, batch, {.padding = batch % 2}) == kNoError);
      }
    }
  }
}

}  // namespace maskforge::test
