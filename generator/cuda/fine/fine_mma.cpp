// The family for 2:4 and for bitmaps from sm_80; see templates/fine/fine_mma.cuh.

#include "generator/cuda/fine/schedule.h"
#include "generator/cuda/rates.h"

namespace maskforge {
namespace {

using kernels::FineMmaConfig;

FineMmaConfig kernel_config(const FineSchedule& schedule, const Config& config) {
  FineMmaConfig c{schedule.kernel_config(config), config.number("row_warps"),
                  config.number("token_warps")};
  if (config.number("aligned") == 0) c.x_vector = c.y_vector = 1;
  return c;
}

int registers(const FineMmaConfig& c) {
  return 56 + 6 * c.slabs + c.warp_strips() * (c.warp_tokens() / 2 + (c.bitmap ? 24 : 10));
}

// Each quarter of an SM has registers of its own.
int occupancy_of(const LinearProblem& problem, const FineMmaConfig& c) {
  const int warps = 4 * (512 / static_cast<int>(round_up(registers(c), 8)));
  return std::min(warps * kernels::kWarpSize / c.threads(),
                  problem.target.occupancy(c.shared_bytes()));
}

// Few tokens are split along K, and many among the warps of a team.
bool is_valid(const LinearProblem& problem, const FineMmaConfig& c) {
  const bool is_narrow = c.tokens <= 32;
  return c.tokens <= std::max<i64>(8, problem.batch) && c.warp_tokens() <= 64 &&
         (is_narrow ? c.token_warps == 1 && c.side_slabs() == 1 : c.warp_tokens() >= 32) &&
         (is_narrow || c.slices <= 2) && c.threads() >= 128 && registers(c) <= 248 &&
         occupancy_of(problem, c) > 0;
}

FineCosts costs_of(const LinearProblem& problem, const FineMmaConfig& c) {
  const double flop = (c.bitmap ? 2.0 : 1.2) * kernels::kTileSide * kernels::kTileSide * c.tokens;
  // Misaligned values come one by one, and each is waited for.
  const i64 single_loads =
      c.x_vector > 1 ? 0 : ceil_div(std::min<i64>(c.tokens, problem.batch) * 2, c.team_warps());
  return {.shared_bytes = 1.0 * c.row_warps * c.panel_bytes(),
          .arithmetic_clocks = 1.32 * (flop / rates::kMmaFlop + 20.0 * c.row_warps * c.token_warps +
                                       (c.bitmap ? 140 : 0)),
          .step_clocks = 190 + c.warp_strips() * ((c.bitmap ? 320 : 40) + 3.2 * c.warp_tokens()) +
                         700.0 * static_cast<double>(single_loads),
          .start_clocks = 3600,
          .x_weight = 2.2,
          .occupancy = occupancy_of(problem, c)};
}

class FineMmaFamily final : public LinearFamily {
  std::string name() const override { return "fine_mma"; }
  Traits traits() const override {
    return {.needs = {Feature::mma},
            .formats = {ValueFormat::two_of_four, ValueFormat::bitmap},
            .gated = true};
  }

  void offer(const LinearProblem& problem, SearchSpace base, Candidates& found) const override {
    for (int slabs = 1; slabs * problem.sides() <= 2; ++slabs) {
      FineSchedule schedule(problem, slabs);
      SearchSpace space = SearchSpace(base).set("slabs", slabs);
      space.vary("tokens", {8, 16, 32, 64, 128}).vary("slices", {1, 2, 4, 8});
      space.vary("row_warps", {1, 2, 4}).vary("token_warps", {1, 2, 4});
      space.vary("aligned", [&](const Config& so_far) {
        std::vector<int> values;
        if (problem.shape().cols % 8 == 0) values.push_back(1);
        if (values.empty() || so_far.number("row_warps") == 4) values.push_back(0);
        return values;
      });
      space.vary("stages", {2, 3, 4, 6}).vary("cluster", cluster_sizes(problem));
      for (const Config& config : space.configs()) {
        const FineMmaConfig c = kernel_config(schedule, config);
        if (is_valid(problem, c)) schedule.offer(config, c, costs_of(problem, c), found);
      }
    }
  }

  Plan build(const LinearProblem& problem, const Config& config, Binding binding) const override {
    const FineSchedule schedule(problem, config.number("slabs"));
    const FineMmaConfig c = kernel_config(schedule, config);
    auto [kernel, geometry, items] =
        schedule.start(config, binding, "FineMmaConfig", c, occupancy_of(problem, c));
    MASKFORGE_FIELDS(kernel, c.row_warps, c.token_warps);
    return std::move(kernel).finish(geometry);
  }
};

}  // namespace

const Family& fine_mma_family() { return instance_of<FineMmaFamily>(); }

}  // namespace maskforge
