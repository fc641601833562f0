// Hopper's family for 2:4 and for bitmaps; see templates/fine/fine_wgmma.cuh.

#include "generator/cuda/fine/schedule.h"
#include "generator/cuda/tensor_maps.h"

namespace maskforge {
namespace {

using kernels::FineWgmmaConfig;

// The knob `jobs` is 0 where CTAs are not persistent, and otherwise says what a pair shares.
enum Jobs { kOne, kAlone, kSharingW, kSharingX };

FineWgmmaConfig kernel_config(const FineSchedule& schedule, const Config& config) {
  const int jobs = config.number("jobs");
  FineWgmmaConfig c{schedule.kernel_config(config), jobs != kOne, jobs == kSharingW ? 2 : 1,
                    config.number("ahead") != 0};
  if (jobs == kSharingX) {
    c.x_sharers = 2;
    c.slabs /= 2;
  }
  return c;
}

// The assembler keeps the operands of wgmma above the first 24.
int registers(const FineWgmmaConfig& c) {
  return static_cast<int>(
      round_up(std::max(64, c.tokens / 2 + (c.bitmap ? 48 : 40) + (c.ahead ? 16 : 0)), 8));
}

// Each quarter of an SM has registers of its own.
int occupancy_of(const LinearProblem& problem, const FineWgmmaConfig& c) {
  const int warps = static_cast<int>(ceil_div(c.threads(), 128));
  const int by_registers =
      c.borrows_registers() ? c.borrowed_registers() / registers(c) : 512 / registers(c) / warps;
  return std::min({by_registers, problem.target.occupancy(c.shared_bytes()), c.persistent ? 1 : 2});
}

bool is_valid(const LinearProblem& problem, const FineWgmmaConfig& c) {
  if (c.persistent &&
      (c.slices > 1 || c.cluster > 1 || c.epilogue.gated || c.y_vector < 8 || c.tokens < 32 ||
       c.w_sharers > c.slabs || c.sharers() > problem.processors() ||
       c.tile_rows != c.slabs * c.x_sharers * kernels::kTileSide))
    return false;
  // More warpgroups hide each other's loads anyway.
  if (c.ahead && (c.gaps || c.stages < 3 || c.warpgroups() > 3)) return false;
  return c.tokens * c.w_sharers <= std::max<i64>(16, problem.batch) && c.threads() <= 1024 &&
         c.side_slabs() <= std::max(2, c.tokens / 16) && occupancy_of(problem, c) > 0;
}

FineCosts costs_of(const LinearProblem& problem, const FineWgmmaConfig& c) {
  const double arithmetic = (c.bitmap ? 2.0 : 1.0) * std::max(c.tokens, 26);
  const double fetch = c.bitmap ? 560 : 150;
  const double product = 1.38 * arithmetic;
  return {.shared_bytes = 1.0 * c.panel_bytes(),
          .arithmetic_clocks = arithmetic,
          .step_clocks = c.ahead ? std::max(1.09 * fetch, product) : fetch + product,
          .start_clocks = 6000,
          .x_weight = 0.94,
          .occupancy = occupancy_of(problem, c),
          .w_sharers = c.w_sharers,
          .persistent = c.persistent};
}

class FineWgmmaFamily final : public LinearFamily {
  std::string name() const override { return "fine_wgmma"; }
  Traits traits() const override {
    return {.needs = {Feature::wgmma},
            .formats = {ValueFormat::two_of_four, ValueFormat::bitmap},
            .gated = true};
  }

  void offer(const LinearProblem& problem, SearchSpace base, Candidates& found) const override {
    if (!suits_tma(problem)) return;
    for (int slabs = 1; slabs * problem.sides() <= 4; ++slabs) {
      FineSchedule schedule(problem, slabs);
      SearchSpace space = SearchSpace(base).set("slabs", slabs);
      space.vary("tokens", {16, 32, 64, 128, 256}).vary("slices", {1, 2, 3, 4, 6});
      space.vary("stages", {2, 3, 4, 5, 6, 8, 12})
          .vary("jobs", {kOne, kAlone, kSharingW, kSharingX})
          .vary("ahead", {0, 1});
      space.vary("cluster", cluster_sizes(problem));
      for (const Config& config : space.configs()) {
        const FineWgmmaConfig c = kernel_config(schedule, config);
        if (is_valid(problem, c)) schedule.offer(config, c, costs_of(problem, c), found);
      }
    }
  }

  Plan build(const LinearProblem& problem, const Config& config, Binding binding) const override {
    const FineSchedule schedule(problem, config.number("slabs"));
    const FineWgmmaConfig c = kernel_config(schedule, config);
    auto [kernel, geometry, items] =
        schedule.start(config, binding, "FineWgmmaConfig", c, occupancy_of(problem, c));
    MASKFORGE_FIELDS(kernel, c.persistent, c.w_sharers, c.ahead);
    kernel.next_struct();
    add_x_maps(kernel, problem, {c.tokens / c.x_sharers, kernels::kTileSide});
    geometry.cluster *= c.sharers();
    if (c.persistent) {
      kernel.tensor_map("y_boxes",
                        token_map(kernel, Linear::kY, Linear::kYStride, problem.shape().rows,
                                  {c.box_tokens(), kernels::kTileSide}));
      kernel.constant("item_count", items);
      geometry.grid = {Quantity::constant(i64{problem.processors()} / c.sharers() * c.sharers())};
    }
    return std::move(kernel).finish(geometry);
  }
};

}  // namespace

const Family& fine_wgmma_family() { return instance_of<FineWgmmaFamily>(); }

}  // namespace maskforge
