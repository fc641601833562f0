// The dense fallback of a live layer, whose values stay where they are. Another family runs the
// pass on a dense copy in the workspace, which templates/common/unpack.cuh makes from W first, or
// from which templates/wgrad/pack.cuh then takes dW.

#include <numeric>

#include "base/dtype.h"
#include "generator/cuda/rates.h"
#include "generator/cuda/wgrad/gradient_family.h"
#include "maskforge/patterns.h"
#include "problem/ops/training.h"
#include "templates/common/unpack_config.cuh"

namespace maskforge {
namespace {

using kernels::kCopySide;

// The knob that names the family of the dense product. The other knobs are that family's.
constexpr const char* kProduct = "product";

struct DensePass {
  Pass pass;
  Mask mask;  // the layer's, also for dX
  LinearParameters options;

  static std::optional<DensePass> of(const Operation& operation) {
    if (!operation.is_live()) return std::nullopt;
    if (const auto* const linear = dynamic_cast<const Linear*>(&operation)) {
      return DensePass{linear->in_place().transposed ? Pass::input_gradient : Pass::forward,
                       operation.masks().front(), linear->options()};
    }
    if (const auto* const gradient = dynamic_cast<const WeightGradient*>(&operation))
      return DensePass{Pass::weight_gradient, gradient->mask(), gradient->options()};
    return std::nullopt;
  }

  i64 across() const { return ceil_div(mask.shape().cols, kCopySide); }
  i64 copy_values() const { return round_up(mask.shape().rows, kCopySide) * across() * kCopySide; }
  // dW is rounded only once it is packed.
  int value_bytes() const {
    return std::max(size_of(options.dtype), pass == Pass::weight_gradient ? 4 : 0);
  }
  i64 copy_bytes() const { return copy_values() * value_bytes(); }

  // Elsewhere a sparse kernel is sure to be faster, and so no dense product has a copy of its own.
  bool has_a_chance() const {
    constexpr i64 kMaxBytes = i64{1} << 30;
    const i64 side = std::gcd(std::gcd(mask.block().rows, mask.block().cols), 64);
    const double least_density = side == 32 ? 0.4 : side == 16 ? 0.1 : 0.005;
    return side < 64 && mask.density() >= least_density && !options.convolves() &&
           copy_bytes() <= kMaxBytes;
  }

  Problem product(i64 batch) const {
    LinearParameters own = options;
    own.f32_gradient = value_bytes() > size_of(options.dtype);
    return {live_operation(pass, patterns::uniform(mask.shape(), {kCopySide, kCopySide}, 1), own),
            batch};
  }
};

void move_to_workspace(KernelLaunch& launch, int buffer) {
  for (Argument& argument : launch.arguments) {
    if (auto* const map = std::get_if<TensorMapArgument>(&argument); map && map->buffer == buffer)
      map->buffer = TensorMapArgument::kWorkspace;
    if (const auto* const own = std::get_if<BufferArgument>(&argument);
        own && own->buffer == buffer)
      argument = WorkspaceArgument{};
  }
}

Plan after_unpack(Plan product, const DensePass& dense, const Linear& operation) {
  move_to_workspace(std::get<KernelLaunch>(product.launches.front()), Linear::kW);
  const Shape block = dense.mask.block();
  const kernels::UnpackConfig c{dense.options.dtype, static_cast<int>(block.rows),
                                static_cast<int>(block.cols),
                                static_cast<int>(std::gcd(block.cols, 16 / dense.value_bytes())),
                                dense.pass == Pass::input_gradient};
  const Mask& lists = operation.mask();
  const auto for_any_mask = [&](std::span<const i32> words) {
    return padded({words.begin(), words.end()}, operation.in_place().capacity);
  };
  KernelBuilder kernel(std::move(product), "unpack", Binding::live);
  kernel.set_config("UnpackConfig");
  MASKFORGE_FIELDS(kernel, c.element, c.block_rows, c.block_cols, c.vector, c.by_columns);
  kernel.input("w", Linear::kW);
  kernel.workspace("copy", dense.copy_bytes());
  kernel.constant("across", dense.across());
  kernel.constant("lists", lists.grid().rows);
  kernel.table("row_start", {lists.row_start().begin(), lists.row_start().end()});
  kernel.table("columns", for_any_mask(lists.columns()));
  kernel.table("slots", for_any_mask(operation.slots()));
  constexpr int kThreads = kernels::UnpackConfig::kThreads;
  Plan plan = std::move(kernel).finish(
      {.grid = {Quantity::constant(dense.copy_values() / c.vector / kThreads)},
       .threads = kThreads});
  std::ranges::rotate(plan.launches, plan.launches.end() - 1);
  return plan;
}

// The splits' shares lie at the start of the workspace, so the packing takes the place of their
// sum.
Plan before_pack(Plan product, const DensePass& dense, const GradientProblem& problem) {
  product.launches.resize(1);
  auto& launch = std::get<KernelLaunch>(product.launches.front());
  move_to_workspace(launch, WeightGradient::kDw);
  for (Argument& argument : launch.arguments) {
    auto* const number = std::get_if<Quantity>(&argument);
    if (number && number->scalar == WeightGradient::kAccumulate) *number = Quantity::constant(0);
  }
  kernels::GradientShape shape = problem.shape(product.config);
  const int copies = std::exchange(shape.splits, 1);
  const int vector = std::gcd(shape.block_cols, 16 / dense.value_bytes());
  KernelBuilder kernel(std::move(product), "pack", Binding::live);
  start_gradient(kernel, "PackConfig", problem, shape);
  kernel.field("vector", vector);
  kernel.field("copies", copies);
  kernel.workspace("copy", copies * dense.copy_bytes());
  kernel.constant("across", dense.across());
  kernel.constant("copy_values", dense.copy_values());
  add_blocks(kernel, problem);
  constexpr int kThreads = kernels::PackConfig::kThreads;
  const i64 ctas = std::max<i64>(1, ceil_div(problem.values(), i64{vector} * kThreads));
  return std::move(kernel).finish({.grid = {Quantity::constant(ctas)}, .threads = kThreads});
}

class UnpackedFamily final : public Family {
  std::string name() const override { return "unpacked"; }

  // The best few of each family that comes near the best.
  Candidates candidates(const Problem& problem, const Target& target) const override {
    constexpr int kEach = 4;
    const std::optional<DensePass> dense = DensePass::of(*problem.operation);
    if (!dense || !dense->has_a_chance()) return {};
    // Much of the copy stays in L2.
    const double copy_us = 0.62 + 0.52 * (1 + dense->mask.density()) *
                                      static_cast<double>(dense->copy_bytes()) /
                                      rates::kMemoryBytesPerUs;
    const Candidates products = all_candidates(dense->product(problem.batch), target);
    std::map<std::string, int> counts;
    Candidates found;
    for (Candidate each : products) {
      if (each.estimate_us > 1.3 * products.front().estimate_us) break;
      if (++counts[each.config.family] > kEach) continue;
      each.config.set(kProduct, std::exchange(each.config.family, name()));
      each.estimate_us += copy_us;
      each.limits.memory_us += copy_us;
      found.push_back(std::move(each));
    }
    return found;
  }

  Plan plan(const Problem& problem, const Target& target, const Config& config,
            Binding /*binding*/) const override {
    const DensePass dense = DensePass::of(*problem.operation).value();
    Config inner = config;
    inner.family = config.word(kProduct);
    Plan product = make_plan(dense.product(problem.batch), target, inner, Binding::live);
    product.config = config;
    if (const auto* const linear = dynamic_cast<const Linear*>(problem.operation.get()))
      return after_unpack(std::move(product), dense, *linear);
    return before_pack(std::move(product), dense, gradient_problem(problem, target));
  }
};

}  // namespace

const Family& unpacked_family() { return instance_of<UnpackedFamily>(); }

}  // namespace maskforge
