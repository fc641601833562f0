// The portable tensor-core family; see templates/linear/mma.cuh.

#include "generator/cuda/estimate.h"
#include "generator/cuda/linear/split_k/space.h"
#include "generator/cuda/tiling.h"
#include "templates/linear/mma_config.cuh"

namespace maskforge {
namespace {

using kernels::MmaConfig;

constexpr int kMaxWarps = 8;

int tile_cols(const LinearProblem& problem) {
  return tile_side(problem.mask.block().cols, 128 / problem.element_bytes());
}

MmaConfig kernel_config(const LinearProblem& problem, const Config& config) {
  MmaConfig c{split_k_config(problem, config, config.number("tile_rows"))};
  c.x_vector = problem.vector_size(problem.operation.x_cols());
  if (config.number("aligned") == 0) c.x_vector = c.y_vector = 1;
  c.tile_cols = tile_cols(problem);
  c.slices = config.number("slices");
  c.stages = config.number("stages");
  // Four warps for each side, as far as a warp's tile stays between 16 x 16 and 64 x 64.
  c.row_warps = std::max(1, c.tile_rows / 64);
  c.token_warps = std::clamp(4 * problem.sides() / (c.slices * c.row_warps),
                             std::max(1, c.tokens / 64), c.tokens / 16);
  // Narrow tiles come several to a stage, to spread the cost of its barrier.
  c.depth = std::max(c.slices, (c.tokens <= 128 ? 128 : 64) / c.row_bytes());
  return c;
}

bool is_valid(const LinearProblem& problem, const MmaConfig& c) {
  return c.tokens <= std::max<i64>(16, problem.max_tokens()) &&
         c.shared_bytes() <= problem.target.shared_bytes &&
         c.threads() <= kMaxWarps * kernels::kWarpSize && c.threads() * c.x_vector >= c.tile_cols &&
         c.slices >= problem.sides() &&
         (c.slices == problem.sides() || c.tokens * c.tile_rows <= 64 * 64);
}

SplitKCosts costs_of(const LinearProblem& problem, const MmaConfig& c) {
  const double tokens = std::min<double>(c.tokens, static_cast<double>(problem.run_tokens()));
  const double bytes = c.row_bytes() * (tokens + c.tile_rows);
  const double reads = c.row_bytes() * (c.tokens * c.row_warps + c.tile_rows * c.token_warps);
  const double arithmetic = c.tokens * c.tile_rows * c.row_bytes() / rates::kMmaFlop;
  const double copies = bytes / 75 * (c.x_vector == 1 ? 6 : c.row_bytes() == 32 ? 3.5 : 0.89);
  // A CTA waits for memory once for every pipeline's worth of tiles.
  return {.x_bytes = c.row_bytes() * tokens,
          .w_bytes = 1.0 * c.row_bytes() * c.tile_rows,
          .shared_bytes = reads + c.pair_bytes(),
          .arithmetic_clocks = arithmetic,
          .busy_clocks = rates::overlapped_at(
              3, 0.61 * (reads + c.pair_bytes()) / rates::kSharedBytes, 1 * arithmetic, copies),
          .wait_clocks = rates::overlapped(1400.0 / (c.stages - 1), 810) / c.depth,
          .start_clocks = 2300 + 270 * c.slices + 0.0093 * bytes * c.depth * (c.stages - 1) +
                          0.23 * 128 * tokens * c.tile_rows / c.threads(),
          .slices = c.slices,
          .occupancy = std::min(problem.target.shared_bytes / c.shared_bytes(), 768 / c.threads())};
}

class MmaFamily final : public LinearFamily {
  std::string name() const override { return "mma"; }
  Traits traits() const override {
    return {.needs = {Feature::mma},
            .row_order = true,
            .live = true,
            .transposed = true,
            .gated = true,
            .experts = true,
            .window = true,
            .next_norm = true};
  }

  void offer(const LinearProblem& problem, SearchSpace base, Candidates& found) const override {
    if (!problem.has_tensor_cores() || !problem.has_blocks_of(16) ||
        (problem.is_transposed() && problem.element_bytes() != 2)) {
      return;
    }
    for (int tile_rows = tile_side(problem.mask.block().rows, problem.is_transposed() ? 64 : 128);
         tile_rows >= 16; tile_rows /= 2) {
      Splitter splitter = splitter_of_tiles(problem, {tile_rows, tile_cols(problem)});
      SearchSpace space = SearchSpace(base).set("tile_rows", tile_rows);
      space.vary("tokens", {16, 32, 64, 128, 256}).vary("slices", {1, 2, 4, 8});
      space.vary("stages", {2, 3, 5}).vary("aligned", {1, 0});
      space.vary("cluster", cluster_sizes(problem));
      for (const Config& config : space.configs()) {
        const MmaConfig c = kernel_config(problem, config);
        // Loads of single elements are mostly not asynchronous, so more stages would not help them.
        if (!is_valid(problem, c) ||
            (config.number("aligned") == 0 && (c.stages > 2 || c.cluster > 1)))
          continue;
        offer_split_k(problem, config, c, costs_of(problem, c), splitter, found);
      }
    }
  }

  Plan build(const LinearProblem& problem, const Config& config, Binding binding) const override {
    const MmaConfig c = kernel_config(problem, config);
    KernelBuilder kernel = start_split_k(config, binding, "MmaConfig", c);
    MASKFORGE_FIELDS(kernel, c.tile_cols, c.token_warps, c.row_warps, c.slices, c.depth, c.stages);
    KernelBuilder::Geometry geometry = add_tile_items(kernel, problem, config, c, c.tile_cols, 0);
    geometry.threads = c.threads();
    geometry.shared_bytes = c.shared_bytes();
    return std::move(kernel).finish(geometry);
  }
};

}  // namespace

const Family& mma_family() { return instance_of<MmaFamily>(); }

}  // namespace maskforge
