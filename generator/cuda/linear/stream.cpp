// The small-batch family; see templates/linear/stream.cuh.

#include <numeric>

#include "generator/cuda/estimate.h"
#include "generator/cuda/linear/split_k/space.h"
#include "generator/cuda/tiling.h"
#include "templates/linear/stream_config.cuh"

namespace maskforge {
namespace {

using kernels::StreamConfig;

// The columns that a quantized layer's spans must divide: they share a scale, and lie within X.
i64 span_limit(const LinearProblem& problem) {
  const i64 group = problem.is_fp8() ? std::gcd(problem.mask.block().cols, Linear::kFp8Group)
                                     : problem.kernel.format.group;
  return std::gcd(group, problem.shape().cols);
}

int span_of(const LinearProblem& problem, int depth) {
  if (!problem.is_quantized()) return 1;
  const int step_cols = kernels::kSliceChunks * kernels::kChunkBytes / problem.x_bytes();
  return std::max(1, tile_side(span_limit(problem), step_cols * std::gcd(depth, 4)) / step_cols);
}

bool suits(const LinearProblem& problem) {
  const int chunk = kernels::kChunkBytes / problem.x_bytes();
  if (problem.is_fp8()) return span_limit(problem) % (kernels::kSliceChunks * chunk) == 0;
  return problem.has_tensor_cores() && problem.mask.block().cols % chunk == 0 &&
         problem.shape().cols % chunk == 0;
}

StreamConfig kernel_config(const LinearProblem& problem, const Config& config) {
  StreamConfig c{split_k_config(problem, config, config.number("tile_rows"))};
  c.slices = config.number("slices");
  c.depth = config.number("depth");
  c.span = span_of(problem, c.depth);
  c.ahead = config.number_or_zero("ahead") != 0;
  return c;
}

// Of one row's chunk of W.
int chunk_bytes(const StreamConfig& c) {
  return c.format.is_integer() ? c.format.code_bits() : kernels::kChunkBytes;
}

int registers(const StreamConfig& c) {
  const int operands = c.depth * (c.tile_rows * chunk_bytes(c) / 32 + c.tokens / 2);
  if (!c.is_quantized())
    return 32 + std::max(c.tokens, 16) * c.tile_rows / 32 + operands + 2 * c.depth;
  const int accumulators = c.tokens * std::max(c.tile_rows, 16) / 32;
  const int spans = c.depth / c.span;
  if (c.is_fp8())
    return 40 + 2 * accumulators + c.tokens / 2 + operands + spans * (2 + c.tokens / 4);
  const int scales = (c.format.strip_rows + 15) / 16 + (c.format.zero_points ? 1 : 0);
  const int unpacking = c.tile_rows / 4 + (c.format.code_bits() == 8 ? 16 : 0);
  // Codes fall free as they are unpacked, so a second set takes only half as many more.
  const int next = c.ahead ? c.depth * c.tile_rows * chunk_bytes(c) / 64 + 3 * spans : 0;
  return 32 + accumulators + unpacking + operands + next +
         spans * (1 + c.tile_rows / c.format.strip_rows * scales);
}

// Each quarter of an SM has registers of its own.
int ctas_that_fit(const LinearProblem& problem, const StreamConfig& c, int registers) {
  const int warps = 4 * std::min(16, 512 / static_cast<int>(round_up(registers, 8)));
  return std::max(
      1, std::min(warps / c.slices, problem.target.shared_bytes / (c.shared_bytes() + 1024)));
}

int occupancy_of(const LinearProblem& problem, const StreamConfig& c) {
  return std::min({ctas_that_fit(problem, c, registers(c)), 1024 / c.threads(), 16});
}

bool is_valid(const LinearProblem& problem, const StreamConfig& c) {
  // Experts are tuned on even runs, but a long one reads its weights once for each tile.
  // Where unpacking is the limit, short runs lose more by a tile that is mostly empty.
  const bool has_short_runs = problem.is_quantized() && problem.run_tokens() <= 4;
  const int min_tokens = problem.runs() > 1 && problem.batch >= 16 && !has_short_runs ? 16 : 8;
  return c.tokens >= min_tokens && c.tokens <= std::max<i64>(min_tokens, problem.max_tokens()) &&
         c.slices >= problem.sides() &&
         (c.next_norm == Norm::none || c.tile_rows % kernels::kStatisticsGroup == 0) &&
         registers(c) <= std::min(220, 512 / static_cast<int>(ceil_div(c.slices, 4))) &&
         c.shared_bytes() <= problem.target.shared_bytes / 2;
}

// An SM's clocks for the instructions that unpack and multiply one chunk of each row.
double unpacking_clocks(const StreamConfig& c) {
  const double for_each_pair = (c.is_fp8()                  ? 3
                                : c.shrinks()               ? 2.25
                                : c.format.code_bits() == 4 ? 3.75
                                                            : 5) +
                               c.tokens / (c.is_fp8() ? 8.0 : 32.0);
  const double for_each_step = c.tile_rows / 2.0 * for_each_pair + 8 + c.tokens + 12.0 / c.span;
  const double per_instruction = c.format.is_integer() && c.format.code_bits() == 4 ? 1.31 : 1.49;
  return per_instruction * for_each_step / 4 / kernels::kSliceChunks;
}

double iteration_clocks(const StreamConfig& c, double tokens, double w_chunks, double unpacking) {
  if (c.shrinks()) return (750 + 41 * c.depth * unpacking) * (c.ahead ? 0.7 : 1);
  // With one token, X stays in L1, and the wait is short beside the unpacking.
  const double hidden = c.ahead && tokens > 1 ? 0.3 : 0;
  return (900 + c.depth * (10 * w_chunks + 4.3 * c.tokens + 18 * unpacking)) * (1 - hidden);
}

// The assembler needs a few less than it is allowed, unless it holds many codes ahead.
int likely_registers(const StreamConfig& c) {
  const bool holds_many = c.ahead && c.depth * c.tile_rows * chunk_bytes(c) >= 512;
  return holds_many ? registers(c) : static_cast<int>(std::ceil(0.93 * registers(c)));
}

SplitKCosts costs_of(const LinearProblem& problem, const StreamConfig& c) {
  const double tokens = std::min<double>(c.tokens, static_cast<double>(problem.run_tokens()));
  // L2 sends 32 bytes at least, and L1 takes a clock for each line of 128 that a load touches.
  const double block_bytes = c.block_cols * problem.x_bytes();
  const double w_chunks = 1.0 * c.tile_rows * chunk_bytes(c) / kernels::kChunkBytes;
  const double lines = w_chunks * (block_bytes > 64 && !c.format.is_integer() ? 1 : 0.5) +
                       tokens * std::max(1.0, 64 / block_bytes);
  const double unpacking = c.is_quantized() ? unpacking_clocks(c) : 0;
  const double chunks = c.tile_chunks();
  const double per_iteration = c.slices * c.depth * kernels::kSliceChunks / chunks;  // tiles
  const double x_bytes = chunks * kernels::kChunkBytes * tokens * (block_bytes < 32 ? 2 : 1);
  const double w_bytes = chunks * kernels::kChunkBytes * w_chunks;
  const double arithmetic =
      chunks * 16 * std::max(c.tokens, c.transposed() ? 8 : 16) * c.tile_rows / rates::kWgmmaFlop;
  return {
      .x_bytes = x_bytes,
      .w_bytes = w_bytes,
      .shared_bytes = chunks * lines * rates::kSharedBytes / kernels::kSliceChunks,
      .arithmetic_clocks = arithmetic,
      .busy_clocks = rates::overlapped_at(3, 0.0086 * (x_bytes + w_bytes), 0.25 * chunks * lines,
                                          2.7 * arithmetic, chunks * unpacking),
      .wait_clocks = iteration_clocks(c, tokens, w_chunks, unpacking) / per_iteration,
      .per_iteration = per_iteration,
      .start_clocks = (c.shrinks() ? 2200 + 16 * c.slices : 1600 + 45 * c.slices) +
                      6.4 * registers(c) + 0.17 * c.tokens * c.tile_rows,
      .slices = c.slices,
      .occupancy = occupancy_of(problem, c),
      .likely_occupancy = std::min(32, ctas_that_fit(problem, c, likely_registers(c)))};
}

class StreamFamily final : public LinearFamily {
  std::string name() const override { return "stream"; }
  Traits traits() const override {
    return {.needs = {Feature::mma},
            .formats = {ValueFormat::plain, ValueFormat::fp8, ValueFormat::integer},
            .row_order = true,
            .live = true,
            .gated = true,
            .experts = true,
            .next_norm = true,
            .sums_statistics = true};
  }
  bool can_rotate(const LinearProblem& problem) const override { return problem.has_whole_heads(); }

  void offer(const LinearProblem& problem, SearchSpace base, Candidates& found) const override {
    const Shape block = problem.mask.block();
    if (!suits(problem)) return;
    const kernels::WeightFormat format = problem.kernel.format;
    for (int tile_rows = format.is_integer() ? format.strip_rows
                         : problem.is_fp8()  ? 16
                                             : 8;
         tile_rows <= (format.is_integer() ? 128 : 64) && block.rows % tile_rows == 0;
         tile_rows *= 2) {
      std::map<int, Splitter> splitters;  // by the width of their tiles
      SearchSpace space = SearchSpace(base).set("tile_rows", tile_rows);
      space.vary("tokens", {8, 16, 32, 64});
      if (format.is_integer()) {
        // Their rows are only an iteration or two long, so it pays to fit one closely.
        space.vary("slices", {1, 2, 4, 6, 8, 12, 16, 24, 32}).vary("depth", {1, 2, 3, 4, 6, 8, 16});
        space.vary_optional("ahead");
      } else {
        space.vary("slices", {1, 2, 4, 8, 16, 32}).vary("depth", {1, 2, 4, 8});
      }
      space.vary("cluster", cluster_sizes(problem));
      for (const Config& config : space.configs()) {
        const StreamConfig c = kernel_config(problem, config);
        if (!is_valid(problem, c)) continue;
        if (!splitters.contains(c.tile_cols()))
          splitters.emplace(c.tile_cols(), splitter_of_tiles(problem, {tile_rows, c.tile_cols()}));
        offer_split_k(problem, config, c, costs_of(problem, c), splitters.at(c.tile_cols()), found);
      }
    }
  }

  Plan build(const LinearProblem& problem, const Config& config, Binding binding) const override {
    const StreamConfig c = kernel_config(problem, config);
    KernelBuilder kernel = start_split_k(config, binding, "StreamConfig", c);
    MASKFORGE_FIELDS(kernel, c.slices, c.depth, c.span);
    if (c.ahead) MASKFORGE_FIELDS(kernel, c.ahead);
    KernelBuilder::Geometry geometry = add_tile_items(kernel, problem, config, c, c.tile_cols());
    geometry.threads = c.threads();
    geometry.shared_bytes = c.shared_bytes();
    // Unpacking would take all the registers that it is left.
    if (c.is_quantized()) geometry.ctas_per_sm = occupancy_of(problem, c);
    return std::move(kernel).finish(geometry);
  }
};

}  // namespace

const Family& stream_family() { return instance_of<StreamFamily>(); }

}  // namespace maskforge
