#include "support/training.h"

#include <numeric>

#include "base/dtype.h"
#include "problem/ops/experts.h"

namespace maskforge::test {
namespace {

using Launcher = std::function<void(const Call&)>;

std::string gradient_error(const Device& device, const WeightGradient& operation, i64 batch,
                           const Placement& placement, const Launcher& launch) {
  const auto [rows, cols] = operation.shape();
  const i64 size = size_of(operation.options().dtype);
  for (const bool accumulates : {false, true}) {
    const TestCase test = !placement.ends.empty()
                              ? experts_test_case(operation, batch, placement.ends, accumulates)
                          : accumulates ? operation.accumulating_test_case(batch)
                                        : operation.test_case(batch);
    const TestOutput& expected = test.outputs.front();
    const PlacedMatrix x(device, test.inputs[0].pattern, {batch, cols}, size, placement, kNan);
    const PlacedMatrix dy(device, test.inputs[1].pattern, {batch, rows}, size, placement, kNan);
    const PlacedMatrix dw(device,
                          accumulates ? test.inputs.back().pattern : Bytes(expected.bytes(), kNan),
                          {expected.elements > 0 ? 1 : 0, expected.bytes()}, 1, {}, kGuard);
    Call call = test.call;
    call.buffers = {x.data(), dy.data(), dw.data()};
    std::optional<PlacedMatrix> ends;
    if (const int experts = operation.options().experts; experts > 0) {
      ends.emplace(device, test.inputs[2].pattern, Shape{1, experts}, 4, Placement{}, kNan);
      call.buffers[WeightGradient::kEnds] = ends->data();
    }
    call.scalars[WeightGradient::kXStride] += placement.padding;
    call.scalars[WeightGradient::kDyStride] += placement.padding;
    launch(call);
    if (const std::string error = dw.error(device, expected); !error.empty())
      return (accumulates ? "accumulating, " : "") + error;
  }
  return kNoError;
}

std::string launch_error(const Device& device, const Operation& operation, i64 batch,
                         const Placement& placement, Layout layout, const Launcher& launch) {
  if (const auto* const gradient = dynamic_cast<const WeightGradient*>(&operation))
    return gradient_error(device, *gradient, batch, placement, launch);
  PlacedProduct product(device, dynamic_cast<const Linear&>(operation), batch, placement);
  launch(product.call(layout));
  return product.error();
}

Shape random_block(bool irregular, Random& random) {
  if (irregular)
    return pick<Shape>(random, {{1, 1}, {3, 3}, {10, 10}, {4, 8}, {7, 1}, {32, 32}, {200, 200}});
  if (random.below(3) == 0) return pick<Shape>(random, {{16, 16}, {16, 64}, {64, 16}, {48, 96}});
  return pick<Shape>(
      random,
      {{32, 32}, {32, 32}, {64, 64}, {64, 64}, {128, 128}, {128, 32}, {64, 192}, {256, 256}});
}

LiveCase draw_live_case(Pass pass, Random& random) {
  const bool irregular = random.below(2) == 0;
  const Shape block = random_block(irregular, random);
  const i64 unit = pick<i64>(random, {1, 2, 4, 8, 8});
  const auto side = [&] { return round_up(1 + random.below(irregular ? 150 : 600), unit); };
  const Shape shape{side(), side()};
  LinearParameters options{
      Arithmetic{.dtype = irregular
                              ? pick(random, {DType::f16, DType::bf16, DType::f32, DType::f64})
                              : pick(random, {DType::f16, DType::bf16})},
      Epilogue{.bias = random.below(2) == 0}, Resources{.sm_limit = pick(random, {0, 0, 1, 2, 7})}};
  options.f32_gradient = size_of(options.dtype) == 2 && random.below(2) == 0;
  const Mask first = random_mask(shape, block, random);
  const Mask second = random_mask(shape, block, random);
  const i64 capacity = random.below(3) == 0 ? first.grid().rows * first.grid().cols
                                            : std::max(first.blocks(), second.blocks());
  const auto operation = [&](const Mask& mask) {
    return live_operation(pass, mask, options, capacity,
                          random_slots(mask.blocks(), capacity, random));
  };
  return {operation(first), operation(second),
          fmt::format("{} of {} in {}, then {}, of {} blocks of {}, {}", name_of(pass),
                      to_string(shape), first.blocks(), second.blocks(), capacity, to_string(block),
                      canonical_json(options)),
          pick<i64>(random, {16, 64, 128, 256, 512, 4096})};
}

}  // namespace

std::vector<i32> random_slots(i64 blocks, i64 capacity, Random& random) {
  std::vector<i32> slots(capacity);
  std::iota(slots.begin(), slots.end(), 0);
  for (i64 i = 0; i < blocks; ++i) std::swap(slots[i], slots[i + random.below(capacity - i)]);
  slots.resize(blocks);
  return slots;
}

LiveCase random_live_case(const std::string& family, Pass pass, const Target& target,
                          Random& random) {
  LiveCase last;
  draw_for(
      family, [&](Random& own) { return (last = draw_live_case(pass, own)).problem(); }, target,
      random);
  return last;
}

std::vector<std::pair<std::string, Pass>> live_families(const Target& target) {
  std::vector<std::pair<std::string, Pass>> all;
  for (const Pass pass : kPasses) {
    const auto draw = [&](Random& random) { return draw_live_case(pass, random).problem(); };
    for (const std::string& family : families_taking(draw, target)) all.emplace_back(family, pass);
  }
  return all;
}

std::string pass_error(const Device& device, const Operation& operation, const Plan& plan,
                       const Executable& executable, i64 batch, const Placement& placement) {
  const i64 bytes = plan.workspace_for({.scalars = {batch}});
  const Memory workspace = device.allocate(bytes);
  device.fill(workspace.get(), kNan, bytes);
  return launch_error(device, operation, batch, placement, plan.config.layout, [&](Call call) {
    call.workspace = workspace.get();
    if (plan.accepts(call)) executable.launch(call, nullptr);
  });
}

std::string pass_error(const Device& device, const Operation& operation, const LiveLinear& layer,
                       i64 batch, const Placement& placement) {
  const Workspace workspace = layer.make_workspace();
  return launch_error(device, operation, batch, placement, Layout::bsr, [&](const Call& call) {
    const auto& in = call.buffers;
    const auto& number = call.scalars;
    void* const y = const_cast<void*>(in[Linear::kY]);
    if (operation.name() == WeightGradient::kName) {
      layer.weight_gradient(
          {in[WeightGradient::kX], in[WeightGradient::kDy],
           const_cast<void*>(in[WeightGradient::kDw]), batch, number[WeightGradient::kXStride],
           number[WeightGradient::kDyStride], number[WeightGradient::kAccumulate] != 0},
          workspace);
    } else if (operation.name() == Linear::kTransposedName) {
      layer.input_gradient({in[Linear::kX], in[Linear::kW], y, batch, number[Linear::kXStride],
                            number[Linear::kYStride]},
                           workspace);
    } else {
      layer.forward({in[Linear::kX], in[Linear::kW], in[Linear::kBias], y, batch,
                     number[Linear::kXStride], number[Linear::kYStride]},
                    workspace);
    }
  });
}

std::string live_error(const Device& device, const LiveCase& masks, const Problem& problem,
                       const Program& program, std::span<const i64> batches) {
  const auto executable = device.load(program);
  for (const auto& operation : {masks.first, masks.second}) {
    const Plan plan =
        make_plan({operation, problem.batch}, device.target(), program.plan.config, Binding::live);
    if (!run_alike(plan, program.plan)) return "more than the tables depends on the mask";
    device.synchronize();
    executable->replace_tables(plan);
    device.synchronize();
    for (const i64 batch : batches) {
      const std::string error =
          pass_error(device, *operation, plan, *executable, batch, {.padding = batch % 2 * 8});
      if (!error.empty())
        return fmt::format("{} mask, batch {}: {}", operation == masks.first ? "first" : "second",
                           batch, error);
    }
  }
  return kNoError;
}

}  // namespace maskforge::test
