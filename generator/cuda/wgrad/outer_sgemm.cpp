// The family for the weight gradient in f32; see templates/wgrad/outer_sgemm.cuh.

#include "generator/cuda/rates.h"
#include "generator/cuda/squares.h"
#include "generator/cuda/wgrad/outer/jobs.h"

namespace maskforge {
namespace {

using kernels::OuterConfig;

constexpr int kSide = 32;
constexpr int kMaxStages = 4;
constexpr int kMaxWarps = 8;  // of an SM, whose registers they use up

int occupancy_of(const Config& config) { return kMaxWarps / config.number("holders"); }

OuterConfig kernel_config(const GradientProblem& problem, const Config& config) {
  OuterConfig c = outer_config(problem, config);
  c.vector = 4;
  c.tf32x3 = config.number("tf32x3") != 0;
  const int bytes = problem.target.shared_bytes_each(occupancy_of(config));
  c.stages = std::min(kMaxStages, (bytes - c.tail_bytes()) / c.stage_bytes());
  return c;
}

OuterCosts costs_of(const GradientProblem& problem, const OuterConfig& c, const Config& config) {
  const double product = square_clocks(problem.target, c.tf32x3);
  return {.panel_clocks = 4 * kSide / rates::kL2Bytes,
          .pair_clocks = product / c.tokens,
          .occupancy = occupancy_of(config),
          .panel_share = 2.4,
          .pair_share = 0.93,
          .pairs_at_once = 4,
          .lone_slowdown = 2.9,
          .step_clocks = 220,
          .latency_clocks = 3600,
          .start_clocks = 3500};
}

class OuterSgemmFamily final : public GradientFamily {
  std::string name() const override { return "outer_sgemm"; }
  bool takes_experts() const override { return true; }

  void offer(const GradientProblem& problem, SearchSpace space, Candidates& found) const override {
    const Shape block = problem.mask.block();
    if (!problem.target.has(Feature::mma) || problem.options().dtype != DType::f32 ||
        block.rows % kSide != 0 || block.cols % kSide != 0 || problem.vector_size() != 4 ||
        problem.operation.window()) {
      return;
    }
    space.set("side", kSide).set("tokens", kSide).set("pairs", 1);
    space.vary("holders", {4, 8}).vary("panels", {6, 9, 12, 18}).vary("tf32x3", {1, 0});
    for (const Config& config : space.configs()) {
      const OuterConfig c = kernel_config(problem, config);
      if (c.stages >= 2) offer_outer(problem, config, c, costs_of(problem, c, config), found);
    }
  }

  Plan build(const GradientProblem& problem, const Config& config) const override {
    const OuterConfig c = kernel_config(problem, config);
    KernelBuilder kernel(config, Binding::live);
    KernelBuilder::Geometry geometry = add_jobs(kernel, problem, c, costs_of(problem, c, config));
    MASKFORGE_FIELDS(kernel, c.tf32x3);
    geometry.threads = kernels::kWarpSize * c.consumers;
    return std::move(kernel).finish(geometry);
  }
};

}  // namespace

const Family& outer_sgemm_family() { return instance_of<OuterSgemmFamily>(); }

}  // namespace maskforge
