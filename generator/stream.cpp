// The small-batch family; see templates/stream.cuh.

#include "generator/pieces/space.h"
#include "generator/rates.h"
#include "generator/search_space.h"
#include "templates/stream_config.cuh"

namespace maskforge {
namespace {

using kernels::StreamConfig;

StreamConfig kernel_config(const LinearProblem& problem, const Config& config) {
  return {.element = problem.element(),
          .block_cols = static_cast<int>(problem.mask.block().cols),
          .tile_rows = config.number("tile_rows"),
          .tokens = config.number("tokens"),
          .cluster = config.number("cluster"),
          .y_vector = problem.y_vector(),
          .slices = config.number("slices"),
          .depth = config.number("depth")};
}

PieceShape shape_of(const StreamConfig& c) {
  return {c.tile_rows, c.tokens, c.tile_cols(), c.y_vector};
}

int registers(const StreamConfig& c) {
  return 32 + std::max(c.tokens, 16) * c.tile_rows / 32 +
         c.depth * (2 + (c.tile_rows + c.tokens) / 2);
}

int resident_ctas(const LinearProblem& problem, const StreamConfig& c) {
  return std::max(1, std::min({65536 / (static_cast<int>(round_up(registers(c), 8)) * c.threads()),
                               problem.target.shared_bytes / (c.shared_bytes() + 1024),
                               1024 / c.threads(), 16}));
}

PieceCosts costs_of(const LinearProblem& problem, const StreamConfig& c) {
  const double tokens = std::min<double>(c.tokens, static_cast<double>(problem.batch));
  // L2 sends 32 bytes at least, and L1 takes a clock for each line of 128 that a load touches.
  const double block_bytes = c.block_cols * problem.element_bytes();
  const double lines =
      c.tile_rows * (block_bytes > 64 ? 1 : 0.5) + tokens * std::max(1.0, 64 / block_bytes);
  return {.l2_bytes = kernels::kChunkBytes * (c.tile_rows + tokens * (block_bytes < 32 ? 2 : 1)),
          .shared_bytes = lines * rates::kSharedBytes / kernels::kSliceChunks,
          .arithmetic_clocks = 16.0 * std::max(c.tokens, 16) * c.tile_rows / rates::kWgmmaFlop,
          .issue_clocks = 0.38 * lines,
          .wait_clocks = (715 + 9.7 * c.depth * (c.tile_rows + c.tokens)) /
                         (c.slices * c.depth * kernels::kSliceChunks),
          .start_clocks = 400,
          .slices = c.slices,
          .resident = resident_ctas(problem, c)};
}

class StreamFamily final : public LinearFamily {
  std::string name() const override { return "stream"; }
  bool follows_row_order() const override { return true; }
  bool can_be_live() const override { return true; }

  std::vector<Candidate> offer(const LinearProblem& problem, const Config& base) const override {
    const Shape block = problem.mask.block();
    const int chunk = kernels::kChunkBytes / problem.element_bytes();
    if (!problem.has_tensor_cores() || block.cols % chunk != 0 ||
        problem.mask.shape().cols % chunk != 0) {
      return {};
    }
    std::vector<Candidate> found;
    for (int tile_rows = 8; tile_rows <= 64 && block.rows % tile_rows == 0; tile_rows *= 2) {
      Cutter cutter = cutter_of_tiles(problem, {tile_rows, chunk});
      SearchSpace space(Config(base).set("tile_rows", tile_rows));
      space.vary("tokens", {8, 16, 32, 64});
      space.vary("slices", {1, 2, 4, 8, 16, 32}).vary("depth", {1, 2, 4, 8});
      space.vary("cluster", [&](const Config&) { return cluster_sizes(problem); });
      for (const Config& config : space.configs()) {
        const StreamConfig c = kernel_config(problem, config);
        if (c.tokens <= std::max<i64>(8, problem.batch) &&
            registers(c) <= std::min(220, 65536 / c.threads()) &&
            c.shared_bytes() <= problem.target.shared_bytes / 2) {
          offer_pieces(problem, config, shape_of(c), costs_of(problem, c), cutter, found);
        }
      }
    }
    return found;
  }

  Plan build(const LinearProblem& problem, const Config& config, Binding binding) const override {
    const StreamConfig c = kernel_config(problem, config);
    KernelBuilder kernel = start_pieces(problem, config, binding, "StreamConfig", shape_of(c));
    kernel.field("slices", c.slices);
    kernel.field("depth", c.depth);
    KernelBuilder::Geometry geometry =
        add_pieces(kernel, problem, config, shape_of(c),
                   cutter_of_tiles(problem, {c.tile_rows, c.tile_cols()}),
                   list_of_tiles(problem, c.tile_cols()));
    geometry.threads = c.threads();
    geometry.shared_bytes = c.shared_bytes();
    return std::move(kernel).finish(geometry);
  }
};

}  // namespace

const Family& stream_family() {
  static const StreamFamily kFamily;
  return kFamily;
}

}  // namespace maskforge
