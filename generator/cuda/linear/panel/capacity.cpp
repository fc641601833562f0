#include "generator/cuda/linear/panel/capacity.h"

#include "generator/cuda/linear/panel/programs.h"

namespace maskforge {

// Each step has at least one tile or one row, and each CTA of a cluster has words of its own.
PanelCapacity::PanelCapacity(const LinearProblem& problem, const PanelChoice& choice) {
  const kernels::PanelConfig& c = choice.kernel;
  const Shape block = problem.mask.block();
  const i64 rows = ceil_div(problem.mask.shape().rows, c.tile_rows);
  const i64 tiles = problem.capacity() * (block.rows / c.tile_rows) * (block.cols / c.tile_cols);
  const i64 loads_of_job = c.groups_per_job() * ceil_div(problem.mask.shape().cols, c.panel_cols) *
                           ceil_div(c.bits_per_panel(), max_tiles_per_load(c));
  jobs = choice.groups(problem, rows) / c.groups_per_job();
  longest_job = std::min(tiles, loads_of_job) + rows;
  steps = std::min(tiles, (jobs + 1) * loads_of_job) + rows;
  words =
      2 * c.cluster() * (kernels::kStepHeadWords * steps + 2 * tiles + rows) + kernels::kWarpSize;
}

}  // namespace maskforge
