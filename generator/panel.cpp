// The large-batch family for Hopper; see templates/panel.cuh.

#include <bit>

#include "generator/panel/space.h"
#include "generator/panel/turns.h"

namespace maskforge {
namespace {

using kernels::PanelConfig;

// A schedule covers enough tokens for a few jobs on each worker, and more while its table is small.
// A longer batch repeats it.
constexpr i64 kLeastJobsPerWorker = 6;
constexpr i64 kTurnsPerCta = 320;
constexpr i64 kMaxTokenTiles = (kernels::Turn::kNoTokenTile + 1) / 2;

void add_fields(KernelBuilder& kernel, const PanelConfig& c, const Config& config) {
  kernel.field("tile_rows", c.tile_rows);
  kernel.field("tile_cols", c.tile_cols);
  kernel.field("tiles_across", c.tiles_across);
  kernel.field("panel_cols", c.panel_cols);
  kernel.field("group", c.group);
  kernel.field("tokens", c.tokens);
  kernel.field("warpgroups", c.warpgroups);
  kernel.field("feed", "Feed::" + config.word("feed"));
  kernel.field("sharing", "Sharing::" + config.word("sharing"));
}

TensorMapArgument matrix_map(int buffer, Quantity rows, i64 cols, Quantity stride, Shape box) {
  stride.factor *= 2;
  return {.buffer = buffer,
          .sizes = {Quantity::constant(cols), rows},
          .stride_bytes = {stride},
          .box = {static_cast<u32>(box.cols), static_cast<u32>(box.rows)},
          .swizzle_bytes = static_cast<int>(box.cols) * 2};
}

void add_operands(KernelBuilder& kernel, const LinearProblem& problem, const PanelChoice& choice) {
  const PanelConfig& c = choice.kernel;
  const Shape shape = problem.mask.shape();
  const Shape block = problem.mask.block();
  const auto by_token = [&](int buffer, int stride, i64 cols, int box_cols) {
    kernel.require({.of_buffer = false, .slot = stride, .least = cols});
    return matrix_map(buffer, {.scalar = Linear::kBatch}, cols, {.scalar = stride},
                      {c.tokens, box_cols});
  };

  kernel.tensor_map("x", by_token(Linear::kX, Linear::kXStride, shape.cols, c.panel_cols));
  // The BSR values, read in place as one tall matrix of block rows.
  const i64 value_rows = std::max<i64>(1, problem.mask.blocks() * block.rows);
  kernel.tensor_map("w", matrix_map(Linear::kW, Quantity::constant(value_rows), block.cols,
                                    Quantity::constant(block.cols), {c.tile_rows, c.tile_cols}));
  if (c.epilogue.bias) {
    TensorMapArgument bias = matrix_map(Linear::kBias, Quantity::constant(1), shape.rows,
                                        Quantity::constant(shape.rows), {1, c.tile_rows});
    bias.swizzle_bytes = 0;
    kernel.tensor_map("bias", bias);
  }
  if (c.epilogue.residual) {
    kernel.tensor_map("residual", by_token(Linear::kResidual, Linear::kResidualStride, shape.rows,
                                           c.output_box_cols()));
  }
  kernel.tensor_map("y", by_token(Linear::kY, Linear::kYStride, shape.rows, c.output_box_cols()));
  kernel.scalar("batch", Linear::kBatch);
  require_alignment(kernel, problem, 8, 8);
}

// Returns the number of CTAs.
i64 add_turns(KernelBuilder& kernel, const LinearProblem& problem, const PanelChoice& choice,
              std::span<const PanelJob> jobs) {
  std::vector<double> costs;
  i64 steps = 0;
  for (const PanelJob& job : jobs) {
    costs.push_back(job.cost);
    steps += std::ssize(job.steps);
  }
  const i64 workers = choice.workers(problem);
  const i64 tokens = choice.kernel.cluster_tokens();
  // A power of two, as the batch is, so that the last round is a whole one.
  const auto enough = static_cast<i64>(
      std::bit_ceil<u64>(std::max(ceil_div(kLeastJobsPerWorker * workers, std::ssize(jobs)),
                                  kTurnsPerCta * workers / steps / 2)));
  const i64 token_tiles = std::min({ceil_div(problem.batch, tokens), enough, kMaxTokenTiles});

  PanelTurns tables =
      place_turns(jobs, schedule(costs, token_tiles, workers), choice.kernel.cluster());
  const i64 ctas = std::ssize(tables.counts);
  kernel.table("turns", std::move(tables.turns));
  kernel.table("turn_counts", std::move(tables.counts));
  kernel.constant("turns_per_cta", tables.per_cta);
  kernel.constant("round_tokens", token_tiles * tokens);
  return ctas;
}

class PanelFamily final : public LinearFamily {
  std::string name() const override { return "panel"; }

  std::vector<Candidate> offer(const LinearProblem& problem, const Config& base) const override {
    return panel_candidates(problem, base);
  }

  Plan build(const LinearProblem& problem, const Config& config, Binding binding) const override {
    const PanelChoice choice(problem, config);
    const PanelConfig& c = choice.kernel;
    const Tiling tiling = choice.tiling(problem);
    const auto groups =
        group_rows(tiling, c, choice.costs(), choice.groups(problem, tiling.summary().used_rows));
    PanelPrograms programs = write_programs(tiling, c, groups, choice.step_panels, choice.zeros_at);

    KernelBuilder kernel(config, binding);
    start_config(kernel, "PanelConfig", problem);
    add_fields(kernel, c, config);
    add_operands(kernel, problem, choice);
    kernel.table("steps", std::move(programs.words));
    const i64 ctas = add_turns(kernel, problem, choice, programs.jobs);
    return std::move(kernel).finish({.grid = {Quantity::constant(ctas)},
                                     .threads = c.threads(),
                                     .shared_bytes = kernels::kPanelSharedBytes,
                                     .cluster = c.cluster()});
  }
};

}  // namespace

const Family& panel_family() {
  static const PanelFamily kFamily;
  return kFamily;
}

}  // namespace maskforge
