// The portable tensor-core family for the weight gradient; see templates/wgrad/outer_mma.cuh.

#include <set>

#include "generator/cuda/rates.h"
#include "generator/cuda/wgrad/outer/jobs.h"

namespace maskforge {
namespace {

using kernels::OuterConfig;

constexpr int kMaxStages = 5;

OuterConfig kernel_config(const GradientProblem& problem, const Config& config) {
  OuterConfig c = outer_config(problem, config);
  c.vector = config.number("vector");
  const int bytes = problem.target.shared_bytes_each(config.number("resident"));
  // Loads of single elements are not asynchronous, so more stages would not help them.
  c.stages = std::min(c.vector == 1 ? 2 : kMaxStages, (bytes - c.tail_bytes()) / c.stage_bytes());
  return c;
}

OuterCosts costs_of(const OuterConfig& c, const Config& config) {
  const double row_bytes = 2 * c.side;
  const double copy_clocks = row_bytes / rates::kL2Bytes * (c.vector == 8 ? 1.8 : 12.0 / c.vector);
  return {.panel_clocks = copy_clocks,
          .pair_clocks = rates::overlapped(3 * row_bytes / rates::kSharedBytes,
                                           4.0 * c.side * c.side / rates::kMmaFlop),
          .occupancy = config.number("resident"),
          .panel_share = c.side == 32 ? 0.57 : 1.02,
          .pair_share = c.side == 32 ? 1.41 : 2.2,
          .lone_slowdown = 3.9,
          .step_clocks = 860,
          .latency_clocks = 1400,
          .start_clocks = 4200};
}

class OuterMmaFamily final : public GradientFamily {
  std::string name() const override { return "outer_mma"; }
  bool takes_experts() const override { return true; }

  void offer(const GradientProblem& problem, SearchSpace space, Candidates& found) const override {
    if (!problem.target.has(Feature::mma) || !problem.has_tiles_of(16)) return;
    const bool wide = problem.has_tiles_of(32);
    space.vary("side", {wide ? 32 : 16}).vary("holders", {4, 8, 16}).vary("resident", {1, 2});
    space.vary("pairs", wide ? std::vector{1, 2} : std::vector{2, 4, 8});
    space.vary("panels", {8, 12, 18, 32}).vary("tokens", {32, 64});
    space.vary("vector", std::set{1, problem.vector_size()});
    for (const Config& config : space.configs()) {
      const OuterConfig c = kernel_config(problem, config);
      const int registers = c.pairs * c.side * c.side / 16 + 64;
      const int allowed = 2048 / (c.consumers * config.number("resident"));
      const std::size_t before = found.size();
      if (c.stages >= 2 && registers <= allowed)
        offer_outer(problem, config, c, costs_of(c, config), found);
      // With no register to spare it may spill, so only a measurement should pick it.
      if (found.size() > before && registers == allowed) found.back().estimate_us *= 1.25;
    }
  }

  Plan build(const GradientProblem& problem, const Config& config) const override {
    const OuterConfig c = kernel_config(problem, config);
    KernelBuilder kernel(config, Binding::live);
    KernelBuilder::Geometry geometry = add_jobs(kernel, problem, c, costs_of(c, config));
    geometry.threads = kernels::kWarpSize * c.consumers;
    return std::move(kernel).finish(geometry);
  }
};

}  // namespace

const Family& outer_mma_family() { return instance_of<OuterMmaFamily>(); }

}  // namespace maskforge
