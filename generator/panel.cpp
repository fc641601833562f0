// The large-batch family for Hopper; see templates/panel.cuh.

#include "generator/panel/programs.h"
#include "generator/panel/schedule.h"
#include "generator/panel/space.h"

namespace maskforge {
namespace {

using kernels::PanelConfig;

// A schedule of about this many visits for each worker balances well, and is then repeated.
constexpr i64 kVisitsPerRound = 32;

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
  kernel.field("lag", c.lag);
}

TensorMapArgument matrix_map(int buffer, Quantity rows, i64 cols, Quantity stride, Shape box) {
  stride.factor *= 2;
  return {.buffer = buffer,
          .sizes = {Quantity::constant(cols), rows},
          .stride_bytes = {stride},
          .box = {static_cast<u32>(box.cols), static_cast<u32>(box.rows)},
          .swizzle_bytes = static_cast<int>(box.cols) * 2,
          .promotion_bytes = 128};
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

  TensorMapArgument x = by_token(Linear::kX, Linear::kXStride, shape.cols, c.panel_cols);
  x.promotion_bytes = choice.promotion_bytes;
  kernel.tensor_map("x", x);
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
i64 add_visits(KernelBuilder& kernel, const LinearProblem& problem, const PanelChoice& choice,
               std::span<const PanelJob> jobs) {
  std::vector<double> costs;
  for (const PanelJob& job : jobs) costs.push_back(job.cost);
  const i64 workers = choice.workers(problem);
  const i64 token_tiles = std::min(ceil_div(problem.batch, choice.worker_tokens()),
                                   ceil_div(kVisitsPerRound * workers, std::ssize(jobs)));
  const auto lists = schedule(costs, token_tiles, workers);

  std::size_t per_cta = 0;
  for (const auto& list : lists) per_cta = std::max(per_cta, list.size());
  std::vector<u32> visits;
  for (const auto& list : lists) {
    for (int rank = 0; rank < choice.kernel.cluster(); ++rank) {
      for (std::size_t i = 0; i < per_cta; ++i) {
        const bool due = i < list.size();
        visits.push_back(due ? list[i].token_tile * choice.worker_tokens() : kernels::kNoToken);
        visits.push_back(due ? jobs[list[i].job].programs[rank] : 0);
      }
    }
  }
  kernel.table("visits", std::move(visits));
  kernel.constant("visits_per_cta", static_cast<i64>(per_cta));
  kernel.constant("round_tokens", token_tiles * choice.worker_tokens());
  return std::ssize(lists) * choice.kernel.cluster();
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
    PanelPrograms programs = write_programs(tiling, c, groups, choice.step_panels);

    KernelBuilder kernel(config, binding);
    start_config(kernel, "PanelConfig", problem);
    add_fields(kernel, c, config);
    add_operands(kernel, problem, choice);
    kernel.table("programs", std::move(programs.words));
    const i64 ctas = add_visits(kernel, problem, choice, programs.jobs);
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
