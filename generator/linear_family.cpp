#include "generator/linear_family.h"

#include <bit>
#include <numeric>

#include "base/dtype.h"
#include "generator/cuda/linear/fused.h"
#include "generator/cuda/rates.h"
#include "generator/cuda/window.h"
#include "problem/mask/mask_ops.h"
#include "problem/weights/quantized.h"

namespace maskforge {
namespace {

constexpr const char* kRopeKnob = "rope";

kernels::WeightFormat format_of(const Linear& linear) {
  const LinearParameters& options = linear.options();
  if (options.quantization == Quantization::none) return {};
  const QuantizedLayout packed = quantized_layout(linear);
  return {options.quantization, static_cast<int>(packed.strip_rows()),
          static_cast<int>(packed.group()), options.zero_points};
}

Quantity staged_output_bytes(const LinearProblem& problem) {
  return {.scalar = Linear::kBatch, .factor = problem.shape().rows * problem.element_bytes()};
}

Plan with_fp8_output(Plan plan, const LinearProblem& problem) {
  constexpr int kWarps = 4;
  KernelBuilder kernel(std::move(plan), "fp8_output", Binding::live);
  start_config(kernel, "LinearConfig", {problem.options().dtype});
  kernel.workspace("outputs", 0, staged_output_bytes(problem));
  kernel.output("y", Linear::kY);
  kernel.scalar("y_stride", Linear::kYStride);
  kernel.output("y_scales", Linear::kYScales);
  kernel.scalar("y_scales_stride", Linear::kYScalesStride);
  kernel.scalar("batch", Linear::kBatch);
  kernel.constant("rows", problem.shape().rows);
  return std::move(kernel).finish(
      {.grid = token_grid(ceil_div(problem.shape().rows, kWarps * Linear::kFp8Group), 1),
       .threads = kWarps * kernels::kWarpSize,
       .chained = problem.target.has(Feature::dependent_launch)});
}

}  // namespace

LinearProblem::LinearProblem(const Linear& linear, Layout stored, i64 point, const Target& device)
    : operation(linear),
      layout(stored),
      value_format(value_format_of(linear.options().quantization, stored)),
      mask(linear.stored(stored).mask),
      row_order(linear.stored(stored).row_order),
      batch(linear.tokens(point)),
      target(device) {
  memory_us = (operation.bytes(point) + static_cast<double>(operation.extra_bytes(layout))) /
              rates::kMemoryBytesPerUs;
  const int order_rows = row_order.empty() ? 0 : static_cast<int>(linear.mask().block().rows);
  kernel = {.element = options().dtype,
            .epilogue = {options().bias, options().activation, options().residual, order_rows,
                         options().gated, options().deferred_norm()},
            .block_rows = static_cast<int>(mask.block().rows),
            .block_cols = static_cast<int>(mask.block().cols),
            .experts = options().experts,
            .format = format_of(linear),
            .has_slots = has_slots(),
            .w_transposed = is_transposed(),
            .window = kernel_window(window())};
}

double LinearProblem::run_tiles(i64 tokens) const {
  const auto even = static_cast<double>(ceil_div(run_tokens(), tokens));
  if (runs() == 1) return even;
  // Real runs vary, so that the last tile of each is about half full.
  const double mean = static_cast<double>(batch) / runs();
  return std::min(mean, std::max(even, mean / static_cast<double>(tokens) + 0.5));
}

int LinearProblem::element_bytes() const { return size_of(options().dtype); }

int LinearProblem::processors() const { return usable_processors(target, options().sm_limit); }

bool LinearProblem::has_tensor_cores() const {
  return target.has(Feature::mma) && (element_bytes() == 2 || options().tf32);
}

bool LinearProblem::has_blocks_of(i64 side) const {
  return mask.block().rows % side == 0 && mask.block().cols % side == 0;
}

bool LinearProblem::has_whole_heads() const {
  const i64 size = operation.head_size();
  return std::has_single_bit<u64>(size) && size >= 32 && size <= 256 && element_bytes() == 2 &&
         !options().residual && row_order.empty();
}

int LinearProblem::vector_size(i64 row_length) const {
  return static_cast<int>(std::gcd(row_length, 16 / element_bytes()));
}

bool LinearFamily::takes(const Linear& linear, const Target& target) const {
  const Traits own = traits();
  const LinearParameters& options = linear.options();
  const ValueFormat format = value_format_of(options.quantization);
  return std::ranges::all_of(own.needs, [&](Feature feature) { return target.has(feature); }) &&
         (format != ValueFormat::fp8 || target.has(Feature::fp8)) &&
         (own.live || !linear.is_live()) && (own.transposed || !linear.in_place().transposed) &&
         (own.gated || !options.gated) && (own.experts || options.experts == 0) &&
         (own.window || !linear.window());
}

LinearProblem LinearFamily::problem_of(const Linear& linear, Layout layout, i64 batch,
                                       const Target& target) const {
  // Each CTA reads all statistics of its tokens, which pays only while they are few.
  constexpr i64 kFewTokens = 32;
  constexpr i64 kGroup = Linear::kStatisticsGroup;
  LinearProblem problem{linear, layout, batch, target};
  const LinearParameters& options = linear.options();
  const auto [rows, cols] = linear.shape();
  if (options.next_norm != Norm::none && traits().next_norm && problem.element_bytes() == 2 &&
      std::gcd(std::gcd(rows, problem.mask.block().rows), problem.kernel.epilogue.order_rows) %
              kGroup ==
          0)
    problem.kernel.next_norm = options.next_norm;
  problem.kernel.sums_statistics = options.norm_deferred && traits().sums_statistics &&
                                   batch <= kFewTokens && cols % (4 * kGroup) == 0;
  return problem;
}

Candidates LinearFamily::candidates(const Problem& problem, const Target& target) const {
  const auto* const linear = dynamic_cast<const Linear*>(problem.operation.get());
  if (linear == nullptr || !takes(*linear, target)) return {};
  Candidates all;
  for (const Layout layout : linear->layouts()) {
    const ValueFormat format = value_format_of(linear->options().quantization, layout);
    if (std::ranges::count(traits().formats, format) == 0) continue;
    if (!traits().row_order && !linear->stored(layout).row_order.empty()) continue;
    LinearProblem own = problem_of(*linear, layout, problem.batch, target);
    Config base{name(), layout, {}};
    const auto add = [&] {
      const std::size_t earlier = all.size();
      offer(own, SearchSpace(base), all);
      const double us = target.is_cpu() ? 0 : companions_us(own, companions(own));
      const bool needs_alignment = own.kernel.next_norm != Norm::none || own.kernel.sums_statistics;
      for (Candidate& each : std::span(all).subspan(earlier)) {
        each.estimate_us += us;
        each.universal &= !needs_alignment;
      }
    };
    add();
    const LinearParameters& options = own.options();
    if (!options.rotates() || options.gated || options.norm_after || !can_rotate(own)) continue;
    own.kernel.rope = rope_config(own);
    base.set(kRopeKnob, 1);
    add();
  }
  return all;
}

Companions LinearFamily::companions(const LinearProblem& problem) const {
  const LinearParameters& options = problem.options();
  const kernels::LinearConfig& c = problem.kernel;
  return {.norm = options.takes_norm(),
          .rope = options.rotates() && !c.rope.exists(),
          .scales = options.norm_deferred && !c.sums_statistics,
          .next_norm = options.next_norm != c.next_norm};
}

Plan LinearFamily::with_companions(Plan product, const LinearProblem& problem) const {
  return with_gpu_companions(std::move(product), problem, companions(problem));
}

Plan LinearFamily::plan(const Problem& problem, const Target& target, const Config& config,
                        Binding binding) const {
  const auto& linear = dynamic_cast<const Linear&>(*problem.operation);
  LinearProblem own = problem_of(linear, config.layout, problem.batch, target);
  if (config.knobs.contains(kRopeKnob)) own.kernel.rope = rope_config(own);
  Plan plan = with_companions(build(own, config, binding), own);
  if (!linear.options().fp8_output || traits().fp8_output) return plan;
  return with_fp8_output(std::move(plan), own);
}

void start_config(KernelBuilder& kernel, std::string type, const kernels::LinearConfig& c) {
  kernel.set_config(std::move(type));
  MASKFORGE_FIELDS(kernel, c.element, c.block_rows, c.block_cols, c.experts, c.has_slots,
                   c.w_transposed, c.epilogue.bias, c.epilogue.activation, c.epilogue.residual,
                   c.epilogue.order_rows, c.epilogue.gated);
  add_window(kernel, "window", c.window);
  if (c.rope.exists())
    MASKFORGE_FIELDS(kernel, c.rope.heads, c.rope.key_heads, c.rope.head_size, c.rope.qk_norm);
  if (c.epilogue.norm != Norm::none) MASKFORGE_FIELDS(kernel, c.epilogue.norm, c.sums_statistics);
  if (c.next_norm != Norm::none) MASKFORGE_FIELDS(kernel, c.next_norm);
  if (c.format.kind == Quantization::none) return;
  MASKFORGE_FIELDS(kernel, c.format.kind, c.format.strip_rows, c.format.group,
                   c.format.zero_points);
}

void add_linear_operands(KernelBuilder& kernel, const LinearProblem& problem) {
  kernel.input("x", Linear::kX);
  kernel.scalar("x_stride", Linear::kXStride);
  kernel.input("w", Linear::kW);
  if (problem.options().bias) kernel.input("bias", Linear::kBias);
  if (problem.options().residual) {
    kernel.input("residual", Linear::kResidual);
    kernel.scalar("residual_stride", Linear::kResidualStride);
  }
  if (problem.options().fp8_output) {
    kernel.workspace("y", 0, staged_output_bytes(problem));
    kernel.constant("y_stride", problem.shape().rows);
  } else {
    kernel.output("y", Linear::kY);
    kernel.scalar("y_stride", Linear::kYStride);
  }
  kernel.scalar("batch", Linear::kBatch);
  kernel.constant("rows", problem.shape().rows);
  kernel.constant("cols", problem.mask.shape().cols);
  if (!problem.row_order.empty())
    kernel.table("row_order", {problem.row_order.begin(), problem.row_order.end()});
  if (problem.options().experts > 0) kernel.input("ends", Linear::kEnds);
  if (problem.is_fp8()) {
    kernel.input("x_scales", Linear::kXScales);
    kernel.scalar("x_scales_stride", Linear::kXScalesStride);
  }
  if (problem.is_quantized()) {
    const QuantizedLayout packed = quantized_layout(problem.operation);
    kernel.constant("scales_offset", packed.scales_offset());
    if (problem.options().zero_points)
      kernel.constant("zero_points_offset", packed.zero_points_offset(problem.element_bytes()));
    if (packed.tells_if_moderate())
      kernel.constant("moderate_offset", packed.moderate_offset(problem.element_bytes()));
  }
  add_images(kernel, problem.kernel.window);
  if (problem.kernel.rope.exists()) add_rope_operands(kernel, problem);
  if (problem.options().norm_deferred) add_deferred_operands(kernel, problem);
  if (problem.kernel.next_norm != Norm::none) add_next_norm_operands(kernel, problem);
  kernel.next_struct();
}

std::vector<u32> block_table(const LinearProblem& problem, std::span<const i32> words) {
  return padded({words.begin(), words.end()}, problem.capacity());
}

void add_slots(KernelBuilder& kernel, const LinearProblem& problem) {
  if (problem.has_slots()) kernel.table("slots", block_table(problem, problem.slots()));
}

void require_alignment(KernelBuilder& kernel, const LinearProblem& problem, int x_vector,
                       int y_vector) {
  const auto require = [&](int buffer, std::optional<int> stride, i64 vector) {
    const int bytes = buffer == Linear::kX ? problem.x_bytes() : problem.element_bytes();
    if (vector == 1) return;
    kernel.require({.of_buffer = true, .slot = buffer, .multiple = vector * bytes});
    if (stride) kernel.require({.of_buffer = false, .slot = *stride, .multiple = vector});
  };
  require(Linear::kX, Linear::kXStride, x_vector);
  if (!problem.options().fp8_output) require(Linear::kY, Linear::kYStride, y_vector);
  if (problem.options().bias) require(Linear::kBias, std::nullopt, y_vector);
  if (problem.options().residual) require(Linear::kResidual, Linear::kResidualStride, y_vector);
  if (problem.kernel.sums_statistics)
    kernel.require({.slot = Linear::kXStatistics, .multiple = 16});
  if (problem.kernel.next_norm != Norm::none) {
    for (const int buffer : {Linear::kNextWeight, Linear::kWeighted})
      require(buffer, std::nullopt, kernels::kRun);
  }
  if (!problem.kernel.rope.exists()) return;
  require(Linear::kCos, Linear::kRopeStride, kernels::kRun);
  for (const int buffer :
       {Linear::kSin, Linear::kQWeight, Linear::kKWeight, Linear::kKeyCache, Linear::kValueCache})
    require(buffer, std::nullopt, kernels::kRun);
}

std::array<Quantity, 3> token_grid(i64 ctas, i64 tokens, i64 runs) {
  constexpr i64 kMaxGridY = 65535;
  const i64 unused = (runs - 1) * (tokens - 1);  // at most, in the last tiles of the other runs
  return {Quantity::constant(ctas),
          {.scalar = Linear::kBatch, .divisor = tokens, .limit = kMaxGridY, .addend = unused},
          {.scalar = Linear::kBatch, .divisor = tokens * kMaxGridY, .addend = unused}};
}

}  // namespace maskforge
