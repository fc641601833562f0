// Hopper's family that shares X and splits K; see templates/linear/band.cuh.

#include "generator/cuda/linear/band/schedule.h"
#include "generator/cuda/linear/band/space.h"
#include "generator/cuda/tensor_maps.h"

namespace maskforge {
namespace {

using kernels::BandConfig;

TensorMapArgument tiles_map(const LinearProblem& problem, const BandConfig& c) {
  if (!c.pairs_rows()) return values_map(problem, {c.tile_rows, c.tile_cols});
  const i64 pair = 2 * i64{c.block_cols};
  return matrix_map(Linear::kW, Quantity::constant(problem.capacity() * c.block_rows / 2), pair,
                    Quantity::constant(pair), {c.tile_rows / 2, pair});
}

class BandFamily final : public LinearFamily {
  std::string name() const override { return "band"; }
  Traits traits() const override {
    return {.needs = {Feature::wgmma}, .gated = true, .next_norm = true};
  }

  void offer(const LinearProblem& problem, SearchSpace space, Candidates& found) const override {
    offer_bands(problem, std::move(space), found);
  }

  Plan build(const LinearProblem& problem, const Config& config, Binding binding) const override {
    const BandConfig c = band_config(problem, config);
    const i64 bands = band_count(problem, c, config);
    BandTable table = band_table(problem, c, bands);
    KernelBuilder kernel(config, binding);
    start_config(kernel, "BandConfig", c);
    MASKFORGE_FIELDS(kernel, c.tile_rows, c.tile_cols, c.step_panels, c.tokens, c.token_parts,
                     c.row_parts, c.rows, c.splits, c.sharers, c.sharing, c.feed, c.piece_outputs);
    add_linear_operands(kernel, problem);
    kernel.table("bands", std::move(table.words));
    kernel.constant("steps_per_cta", table.steps_per_cta);
    kernel.next_struct();
    add_x_maps(kernel, problem, {c.tokens, kernels::kBandPanelCols});
    kernel.tensor_map("w_boxes", tiles_map(problem, c));
    require_alignment(kernel, problem, 8, 8);
    return std::move(kernel).finish({.grid = token_grid(bands * c.cluster(), c.cluster_tokens()),
                                     .threads = c.threads(),
                                     .shared_bytes = kernels::kHopperSharedBytes,
                                     .cluster = c.cluster()});
  }
};

}  // namespace

const Family& band_family() { return instance_of<BandFamily>(); }

}  // namespace maskforge
