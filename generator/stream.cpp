// The small-batch family; see templates/stream.cuh.

#include "generator/rates.h"
#include "generator/search_space.h"
#include "generator/tiling.h"
#include "templates/stream_config.cuh"

namespace maskforge {
namespace {

using kernels::kChunkCols;
using kernels::StreamConfig;

StreamConfig kernel_config(const LinearProblem& problem, const Config& config) {
  return {.block_rows = static_cast<int>(problem.mask.block().rows),
          .block_cols = static_cast<int>(problem.mask.block().cols),
          .tile_rows = config.number("tile_rows"),
          .tokens = config.number("tokens"),
          .slices = config.number("slices"),
          .depth = config.number("depth"),
          .y_vector = problem.vector_size(problem.mask.shape().rows)};
}

// Whole block rows, cut into chunks.
Tiling chunks_of(const LinearProblem& problem) {
  return {problem.mask, {problem.mask.block().rows, kChunkCols}};
}

int registers(const StreamConfig& c) {
  return 32 + std::max(c.tokens, 16) * c.tile_rows / 32 +
         c.depth * (2 + (c.tile_rows + c.tokens) / 2);
}

double estimate_us(const LinearProblem& problem, const StreamConfig& c,
                   const Tiling::Summary& chunks, double memory_us) {
  const auto copies = static_cast<double>(ceil_div(problem.batch, c.tokens) * c.tiles_per_block());
  const double ctas = copies * static_cast<double>(problem.mask.grid().rows);
  const double tokens = std::min<double>(c.tokens, static_cast<double>(problem.batch));
  // Loads of 16 bytes a lane reach about two thirds of L2's rate, and X, though cached, counts in
  // full.
  const double x_waste = c.block_cols < 32 ? 1.1 : 1;
  const double chunk_clocks =
      (c.tile_rows + x_waste * tokens) * 2 * kChunkCols / (0.65 * rates::kL2Bytes);
  const double sum_clocks = 60 + 5 * c.tokens + c.slices * (12 + c.tokens * c.tile_rows / 16.0);
  const double active = std::min<double>(ctas, problem.target.processors);
  const double busy =
      (copies * static_cast<double>(chunks.tiles) * chunk_clocks + ctas * sum_clocks) / active;

  const double turn_chunks = c.slices * c.depth * kernels::kSliceChunks;
  const double turn_clocks = rates::kMemoryLatencyClocks + 4 * c.depth * (c.tile_rows + c.tokens);
  const auto duration = [&](double length) {
    return (0.9 + std::ceil(length / turn_chunks)) * turn_clocks + sum_clocks;
  };
  const double resident = std::clamp(65536 / (registers(c) * c.threads()), 1, 32);
  const double waiting = std::max(
      duration(static_cast<double>(chunks.longest_row)),
      duration(copies * static_cast<double>(chunks.tiles) / ctas) * ctas / (resident * active));
  return 0.6 * rates::kLaunchUs +
         rates::overlapped(rates::overlapped(busy, waiting) / rates::kClocksPerUs, memory_us);
}

class StreamFamily final : public LinearFamily {
  std::string name() const override { return "stream"; }

  std::vector<Candidate> offer(const LinearProblem& problem, const Config& base) const override {
    const Shape block = problem.mask.block();
    if (problem.target.capability() < 80 || problem.element_bytes() != 2 || block.rows % 8 != 0 ||
        block.cols % kChunkCols != 0 || problem.mask.shape().cols % kChunkCols != 0) {
      return {};
    }
    SearchSpace space(base);
    space.vary("tile_rows", {8, 16, 32, 64}).vary("tokens", {8, 16, 32, 64});
    space.vary("slices", {1, 2, 4, 8, 16, 32}).vary("depth", {1, 2, 4, 8});
    const Tiling::Summary chunks = chunks_of(problem).summary();
    const double memory_us = rates::memory_us(problem);
    std::vector<Candidate> found;
    for (const Config& config : space.configs()) {
      const StreamConfig c = kernel_config(problem, config);
      if (block.rows % c.tile_rows == 0 && c.tokens <= std::max<i64>(8, problem.batch) &&
          registers(c) <= std::min(220, 65536 / c.threads()) &&
          c.shared_bytes() <= problem.target.shared_bytes / 2) {
        found.push_back({config, estimate_us(problem, c, chunks, memory_us)});
      }
    }
    return found;
  }

  Plan build(const LinearProblem& problem, const Config& config, Binding binding) const override {
    const StreamConfig c = kernel_config(problem, config);
    const Mask& mask = problem.mask;
    const Tiling chunks = chunks_of(problem);
    std::vector<u32> rows;
    for (const i64 row : chunks.longest_first()) {
      rows.insert(rows.end(),
                  {static_cast<u32>(mask.row_start()[row]), static_cast<u32>(chunks.length(row)),
                   static_cast<u32>(row * c.block_rows), 0});
    }

    KernelBuilder kernel(config, binding);
    start_config(kernel, "StreamConfig", problem);
    kernel.field("block_rows", c.block_rows);
    kernel.field("block_cols", c.block_cols);
    kernel.field("tile_rows", c.tile_rows);
    kernel.field("tokens", c.tokens);
    kernel.field("slices", c.slices);
    kernel.field("depth", c.depth);
    kernel.field("y_vector", c.y_vector);
    add_linear_operands(kernel, problem);
    kernel.table("block_rows", std::move(rows));
    kernel.table("columns", {mask.columns().begin(), mask.columns().end()});
    require_alignment(kernel, problem, kChunkCols, c.y_vector);
    return std::move(kernel).finish(
        {.grid = token_grid(chunks.rows() * c.tiles_per_block(), c.tokens),
         .threads = c.threads(),
         .shared_bytes = c.shared_bytes()});
  }
};

}  // namespace

const Family& stream_family() {
  static const StreamFamily kFamily;
  return kFamily;
}

}  // namespace maskforge
