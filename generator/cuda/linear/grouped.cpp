// Hopper's family for experts; see templates/linear/grouped.cuh.

#include "generator/cuda/estimate.h"
#include "generator/cuda/tensor_maps.h"
#include "generator/cuda/tiling.h"
#include "templates/linear/grouped_config.cuh"

namespace maskforge {
namespace {

using kernels::GroupedConfig;

bool sides_are_equal(const LinearProblem& problem) {
  const std::vector<Mask> masks = problem.operation.masks();
  for (std::size_t i = 0; problem.sides() == 2 && i < masks.size(); i += 2) {
    if (masks[i].hash() != masks[i + 1].hash()) return false;
  }
  return problem.sides() == 2;
}

int ctas_per_sm(const GroupedConfig& c) { return 2 / c.warpgroups; }

GroupedConfig kernel_config(const LinearProblem& problem, const Config& config) {
  GroupedConfig c{problem.kernel};
  c.part_block_rows = static_cast<int>(problem.part_block_rows());
  c.tile_rows = config.number("tile_rows");
  c.tile_cols = tile_side(c.block_cols, 64);
  c.tokens = config.number("tokens");
  c.warpgroups = config.number("warpgroups");
  c.joint = sides_are_equal(problem);
  c.dynamic = config.number("dynamic") != 0;
  c.halved = config.number("halved_quarters") * problem.processors() * ctas_per_sm(c) / 4;
  c.stages = std::min(kernels::kMaxGroupedStages,
                      (problem.target.shared_bytes_each(ctas_per_sm(c)) - 512) / c.stage_bytes());
  return c;
}

// `skew` is the longest row over the mean one.
Candidate estimated(const LinearProblem& problem, const Config& config, const GroupedConfig& c,
                    double skew) {
  const double token_tiles = problem.run_tiles(c.tokens) * problem.runs();
  const double width = std::max<double>(
      c.token_unit(), static_cast<double>(problem.batch) / token_tiles + c.token_unit() / 4.0);
  const double jobs = token_tiles * c.row_tiles();
  const double steps = static_cast<double>(problem.mask.blocks()) * c.block_cols / c.tile_cols /
                       c.experts / c.part_block_rows / c.tiles_per_stage();
  const double bytes = width * c.tile_cols * 2 + c.tiles_per_stage() * c.w_bytes();
  const double arithmetic = width * c.tiles_per_stage() * c.w_bytes() / rates::kWgmmaFlop;
  const double waiting = rates::overlapped(460, 2100.0 / (c.stages - 1)) / ctas_per_sm(c);
  const double job = steps * rates::overlapped_at(3, 0.016 * bytes, 0.76 * arithmetic, waiting) +
                     (160 + 0.11 * width * c.tile_rows) / ctas_per_sm(c);
  const double waves = jobs / problem.processors();
  const double tail = (c.dynamic ? 0.41 : 0.78) * (c.halved > 0 ? 0.95 : 1) * ctas_per_sm(c) * skew;
  const double serial = 4500 + (c.dynamic ? 3600 : 0);
  const double waves_us = waves * steps / rates::kClocksPerUs;
  return {.config = config,
          .estimate_us = rates::estimate_us({serial, (waves + tail) * job}, problem.memory_us),
          .limits = {.memory_us = problem.memory_us,
                     .l2_us = waves_us * bytes / rates::kL2Bytes,
                     .arithmetic_us = waves_us * arithmetic,
                     .latency_us = (serial + job) / rates::kClocksPerUs,
                     .l2_bytes = jobs * steps * bytes}};
}

class GroupedFamily final : public LinearFamily {
  std::string name() const override { return "grouped"; }
  Traits traits() const override {
    return {.needs = {Feature::wgmma}, .transposed = true, .gated = true, .experts = true};
  }

  void offer(const LinearProblem& problem, SearchSpace space, Candidates& found) const override {
    const Shape block = problem.mask.block();
    if (problem.options().experts == 0 || !suits_tma(problem) || block.cols % 16 != 0 ||
        problem.shape().rows % 8 != 0) {
      return;
    }
    const double skew =
        static_cast<double>(longest_row_of(problem.mask) * problem.mask.grid().rows) /
        static_cast<double>(std::max<i64>(1, problem.mask.blocks()));
    space.vary("tile_rows", {64, 128, 256}).vary("warpgroups", {1, 2});
    space.vary("tokens", {16, 32, 64, 96, 128, 160, 192, 256});
    space.vary("dynamic", {0, 1}).vary("halved_quarters", {0, 1, 2});
    for (const Config& config : space.configs()) {
      const GroupedConfig c = kernel_config(problem, config);
      const int accumulators = problem.sides() * c.slabs() * c.tokens / 2;
      // One instruction must fit the registers of the launch, before the helpers give theirs up.
      if (c.warpgroups == 1 && c.tokens > 192) continue;
      if (block.rows % c.tile_rows == 0 && c.slabs() > 0 && c.slabs() <= 2 && c.stages >= 3 &&
          accumulators <= kernels::registers_of_two(c.warpgroups) - 40 &&
          c.tokens <= std::max<i64>(16, 8 * problem.run_tokens()) &&
          (c.halved == 0 || c.tokens >= 128)) {
        found.push_back(estimated(problem, config, c, skew));
      }
    }
  }

  Plan build(const LinearProblem& problem, const Config& config, Binding binding) const override {
    const GroupedConfig c = kernel_config(problem, config);
    KernelBuilder kernel(c.dynamic ? with_reset({.config = config}) : Plan{.config = config},
                         name(), binding);
    start_config(kernel, "GroupedConfig", c);
    MASKFORGE_FIELDS(kernel, c.part_block_rows, c.tile_rows, c.tile_cols, c.tokens, c.warpgroups,
                     c.stages, c.joint, c.dynamic, c.halved);
    add_linear_operands(kernel, problem);
    kernel.tensor_map("x_boxes", token_map(kernel, Linear::kX, Linear::kXStride,
                                           problem.shape().cols, {c.token_unit(), c.tile_cols}));
    kernel.tensor_map("w_boxes", values_map(problem, c.tile()));
    if (c.dynamic) kernel.workspace("workspace", kernels::kCounterBytes);
    kernel.table("row_start", {problem.mask.row_start().begin(), problem.mask.row_start().end()});
    kernel.table("columns", block_table(problem, problem.mask.columns()));
    add_slots(kernel, problem);
    require_alignment(kernel, problem, 8, 8);
    return std::move(kernel).finish(
        {.grid = {Quantity::constant(i64{problem.processors()} * ctas_per_sm(c))},
         .threads = c.threads(),
         .shared_bytes = c.shared_bytes(),
         .ctas_per_sm = ctas_per_sm(c),
         .chained = c.dynamic});
  }
};

}  // namespace

const Family& grouped_family() { return instance_of<GroupedFamily>(); }

}  // namespace maskforge
