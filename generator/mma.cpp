// The portable tensor-core family; see templates/mma.cuh.

#include "generator/rates.h"
#include "generator/search_space.h"
#include "generator/tiling.h"
#include "templates/mma_config.cuh"

namespace maskforge {
namespace {

using kernels::MmaConfig;

constexpr int kMaxWarps = 8;

MmaConfig kernel_config(const LinearProblem& problem, const Config& config) {
  const Shape block = problem.mask.block();
  const bool aligned = config.number("aligned") != 0;
  MmaConfig c{.tile_rows = config.number("tile_rows"),
              .tile_cols = tile_side(block.cols, 64),
              .block_cols = static_cast<int>(block.cols),
              .tokens = config.number("tokens"),
              .slices = config.number("slices"),
              .stages = config.number("stages"),
              .x_vector = aligned ? problem.vector_size(problem.mask.shape().cols) : 1,
              .y_vector = aligned ? problem.vector_size(problem.mask.shape().rows) : 1};
  // Four warps in all, as far as a warp's tile stays between 16 x 16 and 64 x 64.
  c.row_warps = std::max(1, c.tile_rows / 64);
  c.token_warps =
      std::clamp(4 / (c.slices * c.row_warps), std::max(1, c.tokens / 64), c.tokens / 16);
  // Narrow tiles come several to a stage, to spread the cost of its barrier.
  c.depth = std::max(c.slices, c.tokens <= 128 ? 64 / c.tile_cols : std::max(1, 32 / c.tile_cols));
  return c;
}

Tiling tiling_of(const LinearProblem& problem, const MmaConfig& c) {
  return {problem.mask, {c.tile_rows, c.tile_cols}};
}

bool is_valid(const LinearProblem& problem, const MmaConfig& c) {
  return c.tokens <= std::max<i64>(16, problem.batch) &&
         c.shared_bytes() <= problem.target.shared_bytes &&
         c.threads() <= kMaxWarps * kernels::kWarpSize && c.threads() * c.x_vector >= c.tile_cols &&
         (c.slices == 1 || c.tokens * c.tile_rows <= 64 * 64);
}

double estimate_us(const LinearProblem& problem, const MmaConfig& c, const Tiling::Summary& tiles,
                   double memory_us) {
  const auto token_tiles = static_cast<double>(ceil_div(problem.batch, c.tokens));
  const double ctas = token_tiles * static_cast<double>(tiling_of(problem, c).rows());
  const double load_clocks = c.pair_bytes() / rates::kL2Bytes *
                                 (c.x_vector == 1     ? 4
                                  : c.tile_cols == 16 ? 1.9
                                                      : 1.15) +
                             12;
  const double shared_reads =
      2.0 * c.tile_cols * (c.tokens * c.row_warps + c.tile_rows * c.token_warps);
  const double tile_clocks = rates::overlapped(
      load_clocks, std::max(2.0 * c.tokens * c.tile_rows * c.tile_cols / rates::kMmaFlop,
                            (shared_reads + c.pair_bytes()) / rates::kSharedBytes));
  const double output_clocks =
      100 + 2 * c.tokens + c.tokens * c.tile_rows * (c.slices + (c.y_vector == 1 ? 4 : 1)) / 24.0;
  const double busy =
      (token_tiles * static_cast<double>(tiles.tiles) * tile_clocks + ctas * output_clocks) /
      problem.target.processors;

  // A CTA waits for memory once for every pipeline's worth of tiles, and CTAs hide each other's
  // waits.
  const double resident =
      std::min(problem.target.shared_bytes / c.shared_bytes(), 768 / c.threads());
  const auto duration = [&](double length) {
    return (3 + length / ((c.stages - 1) * c.depth)) * rates::kMemoryLatencyClocks +
           length * tile_clocks / 2 + output_clocks;
  };
  const double mean_length = token_tiles * static_cast<double>(tiles.tiles) / ctas;
  const double waiting =
      std::max(duration(static_cast<double>(tiles.longest_row)),
               duration(mean_length) * ctas / (resident * problem.target.processors));
  return rates::kLaunchUs +
         rates::overlapped(rates::overlapped(busy, waiting) / rates::kClocksPerUs, memory_us);
}

void add_tables(KernelBuilder& kernel, const Tiling& tiling) {
  std::vector<u32> rows;
  std::vector<u32> tiles;
  for (const i64 row : tiling.longest_first()) {
    rows.insert(rows.end(),
                {static_cast<u32>(tiles.size() / 2), static_cast<u32>(tiling.length(row)),
                 static_cast<u32>(row * tiling.tile().rows), 0});
    for (const Tiling::Tile& tile : tiling.tiles(row)) {
      tiles.push_back(tile.col * tiling.tile().cols);
      tiles.push_back(tile.offset / kernels::kMmaOffsetUnit);
    }
  }
  kernel.table("tile_rows", std::move(rows));
  kernel.table("tiles", std::move(tiles));
}

class MmaFamily final : public LinearFamily {
  std::string name() const override { return "mma"; }

  std::vector<Candidate> offer(const LinearProblem& problem, const Config& base) const override {
    if (!problem.suits_tensor_cores()) return {};
    const double memory_us = rates::memory_us(problem);
    const Shape block = problem.mask.block();
    std::vector<Candidate> found;
    for (int tile_rows = tile_side(block.rows, 128); tile_rows >= 16; tile_rows /= 2) {
      const auto tiles = Tiling(problem.mask, {tile_rows, tile_side(block.cols, 64)}).summary();
      SearchSpace space(Config(base).set("tile_rows", tile_rows));
      space.vary("tokens", {16, 32, 64, 128, 256}).vary("slices", {1, 2, 4, 8});
      space.vary("stages", {2, 3, 5}).vary("aligned", {1, 0});
      for (const Config& config : space.configs()) {
        const MmaConfig c = kernel_config(problem, config);
        const bool universal = config.number("aligned") == 0;
        // Loads of single elements are not asynchronous, so more stages would not help them.
        if (!is_valid(problem, c) || (universal && c.stages > 2)) continue;
        found.push_back({config, estimate_us(problem, c, tiles, memory_us), universal});
      }
    }
    return found;
  }

  Plan build(const LinearProblem& problem, const Config& config, Binding binding) const override {
    const MmaConfig c = kernel_config(problem, config);
    const Tiling tiling = tiling_of(problem, c);
    KernelBuilder kernel(config, binding);
    start_config(kernel, "MmaConfig", problem);
    kernel.field("tile_rows", c.tile_rows);
    kernel.field("tile_cols", c.tile_cols);
    kernel.field("block_cols", c.block_cols);
    kernel.field("tokens", c.tokens);
    kernel.field("token_warps", c.token_warps);
    kernel.field("row_warps", c.row_warps);
    kernel.field("slices", c.slices);
    kernel.field("depth", c.depth);
    kernel.field("stages", c.stages);
    kernel.field("x_vector", c.x_vector);
    kernel.field("y_vector", c.y_vector);
    add_linear_operands(kernel, problem);
    add_tables(kernel, tiling);
    require_alignment(kernel, problem, c.x_vector, c.y_vector);
    return std::move(kernel).finish({.grid = token_grid(tiling.rows(), c.tokens),
                                     .threads = c.threads(),
                                     .shared_bytes = c.shared_bytes()});
  }
};

}  // namespace

const Family& mma_family() {
  static const MmaFamily kFamily;
  return kFamily;
}

}  // namespace maskforge
