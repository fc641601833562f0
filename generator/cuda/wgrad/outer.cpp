// Hopper's family for the weight gradient; see templates/wgrad/outer.cuh.

#include "generator/cuda/tensor_maps.h"
#include "generator/cuda/wgrad/outer/jobs.h"
#include "generator/cuda/window.h"

namespace maskforge {
namespace {

using kernels::OuterConfig;

constexpr int kMaxStages = 8;
constexpr int kWorkingRegisters = 40;
static_assert(int{WeightGradient::kBatch} == Linear::kBatch, "token_map() reads this slot");

OuterConfig kernel_config(const GradientProblem& problem, const Config& config) {
  OuterConfig c = outer_config(problem, config);
  c.stages = std::min(kMaxStages, (problem.target.shared_bytes - c.tail_bytes()) / c.stage_bytes());
  c.vector = 8;
  return c;
}

// Narrow panels are bound by TMA's rate of rows, and their products by shared memory.
OuterCosts costs_of(const OuterConfig& c) {
  return {.panel_clocks = c.side == 64 ? 2.5 : 1.45,
          .pair_clocks = c.side == 64 ? 4.2 : 1.9,
          .panel_share = c.side == 64 ? 0.8 : 1.02,
          .pair_share = c.side == 64 ? 0.95 : 0.7,
          .lone_slowdown = 0.12,
          .step_clocks = 27,
          .latency_clocks = 1300,
          .start_clocks = 4500};
}

class OuterFamily final : public GradientFamily {
  std::string name() const override { return "outer"; }

  void offer(const GradientProblem& problem, SearchSpace space, Candidates& found) const override {
    const std::optional<ConvWindow>& window = problem.operation.window();
    if (!problem.target.has(Feature::wgmma) || !problem.has_tiles_of(32) ||
        problem.vector_size() != 8 || (window && !suits_im2col(*window))) {
      return;
    }
    const bool wide = problem.has_tiles_of(64);
    space.vary("side", {wide ? 64 : 32}).vary("holders", {1, 2, 3, 4});
    space.vary("pairs", wide ? std::vector{1, 2, 3} : std::vector{2, 4, 6, 8, 12});
    space.vary("panels", wide ? std::vector{4, 6, 7, 9, 12} : std::vector{8, 13, 18, 27});
    space.vary("tokens", {32, 64, 128});
    for (const Config& config : space.configs()) {
      const OuterConfig c = kernel_config(problem, config);
      const int accumulators = c.pairs * c.side * c.side / 64;
      if (c.stages >= 3 &&
          accumulators + kWorkingRegisters <= kernels::consumer_registers(c.consumers))
        offer_outer(problem, config, c, costs_of(c), found);
    }
  }

  Plan build(const GradientProblem& problem, const Config& config) const override {
    const OuterConfig c = kernel_config(problem, config);
    const auto [rows, cols] = problem.mask.shape();
    KernelBuilder kernel(config, Binding::live);
    KernelBuilder::Geometry geometry = add_jobs(kernel, problem, c, costs_of(c));
    const std::optional<ConvWindow>& window = problem.operation.window();
    kernel.tensor_map("x_boxes",
                      window ? im2col_map(kernel, *window, {c.tokens, c.side})
                             : token_map(kernel, WeightGradient::kX, WeightGradient::kXStride, cols,
                                         {c.tokens, c.side}));
    kernel.tensor_map("dy_boxes", token_map(kernel, WeightGradient::kDy, WeightGradient::kDyStride,
                                            rows, {c.tokens, c.side}));
    kernel.require({.of_buffer = false, .slot = WeightGradient::kBatch, .least = 1});
    geometry.threads = 128 * (c.consumers + 1);
    return std::move(kernel).finish(geometry);
  }
};

}  // namespace

const Family& outer_family() { return instance_of<OuterFamily>(); }

}  // namespace maskforge
