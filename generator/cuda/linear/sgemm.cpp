// The family for f32; see templates/linear/sgemm.cuh.

#include "generator/cuda/estimate.h"
#include "generator/cuda/squares.h"
#include "generator/linear_family.h"
#include "templates/linear/sgemm/config.cuh"

namespace maskforge {
namespace {

using kernels::SgemmConfig;

constexpr int kSide = 32;
constexpr int kMaxWarps = 8;  // of an SM, whose registers they use up

SgemmConfig kernel_config(const LinearProblem& problem, const Config& config) {
  SgemmConfig c{problem.kernel};
  c.token_warps = config.number("token_warps");
  c.row_warps = config.number("row_warps");
  c.stages = config.number("stages");
  c.tf32x3 = config.number("tf32x3") != 0;
  return c;
}

Candidate estimated(const LinearProblem& problem, const Config& config, const SgemmConfig& c,
                    i64 longest_row) {
  const int warps = c.token_warps * c.row_warps;
  const double occupancy = std::min(problem.target.occupancy(c.shared_bytes()), kMaxWarps / warps);
  const double ctas = problem.run_tiles(c.tokens()) * problem.runs() *
                      static_cast<double>(ceil_div(problem.shape().rows, c.tile_rows()));
  const double per_block = 1.0 * c.block_cols / kSide;
  const double steps = per_block * static_cast<double>(problem.mask.blocks()) /
                       static_cast<double>(problem.mask.grid().rows);
  const double share = ctas / problem.target.processors;
  const double product = square_clocks(problem.target, c.tf32x3);
  const double l2 = c.stage_bytes() / rates::kL2Bytes;
  // A warp has a quarter of an SM, which it cannot keep busy alone.
  const double step = rates::overlapped(4.4 * product, 910.0 / (c.stages - 1));
  const double longest = per_block * static_cast<double>(longest_row);
  // Few CTAs leave the SM idle at their barriers, and a long row may come last.
  const double busy = std::lerp(share, std::ceil(share), 0.32) * (steps + 0.5) *
                          rates::overlapped(warps * product, 1.47 * l2) * (1 + 0.57 / occupancy) +
                      (longest - steps) * step * std::min(1.0, share / occupancy);
  const double waiting =
      std::max(longest + 1, (steps + 1) * std::max(1.0, share / occupancy)) * step;
  const double steps_us = share * steps / rates::kClocksPerUs;
  // On a dense matrix it is close to cuBLASLt, so only a measurement should prefer it.
  const double margin = problem.layout == Layout::dense ? 1.2 : 1;
  return {.config = config,
          .estimate_us = margin * rates::estimate_us({5700, rates::overlapped_at(4, busy, waiting)},
                                                     problem.memory_us),
          .limits = {.memory_us = problem.memory_us,
                     .l2_us = steps_us * l2,
                     .arithmetic_us = steps_us * warps * product,
                     .latency_us = rates::kLaunchUs + waiting / rates::kClocksPerUs,
                     .l2_bytes = ctas * steps * c.stage_bytes()}};
}

class SgemmFamily final : public LinearFamily {
  std::string name() const override { return "sgemm"; }
  Traits traits() const override {
    return {.needs = {Feature::mma}, .live = true, .transposed = true, .experts = true};
  }

  void offer(const LinearProblem& problem, SearchSpace space, Candidates& found) const override {
    if (problem.options().dtype != DType::f32 || !problem.has_blocks_of(kSide) ||
        problem.shape().rows % 4 != 0 || problem.shape().cols % 4 != 0) {
      return;
    }
    const i64 longest_row = longest_row_of(problem.mask);
    space.vary("token_warps", {1, 2, 4, 8}).vary("row_warps", {1, 2, 4});
    space.vary("stages", {2, 3, 4}).vary("tf32x3", {1, 0});
    for (const Config& config : space.configs()) {
      const SgemmConfig c = kernel_config(problem, config);
      if (c.block_rows % c.tile_rows() == 0 && c.token_warps * c.row_warps <= kMaxWarps &&
          c.tokens() <= std::max<i64>(64, problem.max_tokens()) &&
          c.shared_bytes() <= problem.target.shared_bytes) {
        found.push_back(estimated(problem, config, c, longest_row));
      }
    }
  }

  Plan build(const LinearProblem& problem, const Config& config, Binding binding) const override {
    const SgemmConfig c = kernel_config(problem, config);
    const Mask& mask = problem.mask;
    KernelBuilder kernel(config, binding);
    start_config(kernel, "SgemmConfig", c);
    MASKFORGE_FIELDS(kernel, c.token_warps, c.row_warps, c.stages, c.tf32x3);
    add_linear_operands(kernel, problem);
    kernel.table("row_start", {mask.row_start().begin(), mask.row_start().end()});
    kernel.table("columns", block_table(problem, mask.columns()));
    if (problem.options().parts() > 1) kernel.constant("part_rows", problem.part_block_rows());
    add_slots(kernel, problem);
    require_alignment(kernel, problem, 4, 4);
    return std::move(kernel).finish(
        {.grid =
             token_grid(ceil_div(problem.shape().rows, c.tile_rows()), c.tokens(), problem.runs()),
         .threads = c.threads(),
         .shared_bytes = c.shared_bytes()});
  }
};

}  // namespace

const Family& sgemm_family() { return instance_of<SgemmFamily>(); }

}  // namespace maskforge
