// Integer weights with X in shared memory; see templates/band.cuh.

#include <bit>
#include <numeric>

#include "generator/pieces/space.h"
#include "generator/rates.h"
#include "generator/search_space.h"
#include "problem/quantized.h"
#include "templates/band_config.cuh"

namespace maskforge {
namespace {

using kernels::BandConfig;
using kernels::kBandStripRows;

constexpr int kMaxTokens = 32;

// A block row's blocks within a CTA's columns.
struct Run {
  i64 first_block = 0;
  std::span<const i32> columns = {};
  i64 spans = 0;
};

Run run_of(const LinearProblem& problem, const BandConfig& c, i64 cta, int strip) {
  const i64 row = cta / c.cluster * c.tile_rows + i64{strip} * kBandStripRows;
  if (row >= problem.shape().rows) return {};
  const auto all = problem.mask.columns(row / c.block_rows);
  const i64 width = c.x_cols / c.block_cols;
  const auto begin = std::ranges::lower_bound(all, cta % c.cluster * width);
  const auto end = std::ranges::lower_bound(all, (cta % c.cluster + 1) * width);
  if (begin == end) return {};
  const i64 last_cols =
      std::min<i64>(c.block_cols, problem.shape().cols - i64{end[-1]} * c.block_cols);
  return {problem.mask.row_start()[row / c.block_rows] + (begin - all.begin()),
          {begin, end},
          (end - begin - 1) * c.spans_per_block() + last_cols / c.span_cols()};
}

i64 ctas_of(const LinearProblem& problem, const BandConfig& c) {
  return ceil_div(problem.shape().rows, c.tile_rows) * c.cluster;
}

// In spans.
struct Load {
  i64 longest_run = 0;
  i64 fullest_cta = 0;
};

Load load_of(const LinearProblem& problem, const BandConfig& c) {
  Load load;
  for (i64 cta = 0; cta < ctas_of(problem, c); ++cta) {
    i64 sum = 0;
    for (int strip = 0; strip < c.strips(); ++strip) {
      const i64 spans = run_of(problem, c, cta, strip).spans;
      sum += spans;
      load.longest_run = std::max(load.longest_run, spans);
    }
    load.fullest_cta = std::max(load.fullest_cta, sum);
  }
  return load;
}

// All that decides which spans a CTA has. The bands are as low as lets all CTAs run at once.
BandConfig band_config(const LinearProblem& problem, const Config& config) {
  const Shape block = problem.mask.block();
  const int cluster = config.number("cluster");
  const i64 sms = std::min<i64>(problem.processors(), processors_for(problem, cluster));
  const i64 bands = std::max<i64>(1, sms * config.number("resident") / cluster);
  const int x_tokens = static_cast<int>(std::bit_ceil(static_cast<u64>(problem.batch)));
  return {.element = problem.element(),
          .block_rows = static_cast<int>(block.rows),
          .block_cols = static_cast<int>(block.cols),
          .tile_rows = static_cast<int>(
              round_up(ceil_div(problem.shape().rows, bands),
                       config.number("copied") != 0 ? block.rows : kBandStripRows)),
          .tokens = std::max(8, x_tokens),
          .cluster = cluster,
          .y_vector = problem.y_vector(),
          .x_tokens = x_tokens,
          .x_cols = static_cast<int>(ceil_div(problem.mask.grid().cols, cluster) * block.cols),
          .span = config.number("span"),
          .copied = config.number("copied"),
          .format = problem.format()};
}

i64 w_bytes(const LinearProblem& problem) {
  return quantized_layout(problem.operation).bytes(problem.element_bytes());
}

BandConfig with_warps(const LinearProblem& problem, const Config& config, BandConfig c,
                      const Load& load) {
  c.slices = config.number("slices");
  c.spans = config.number("spans");
  c.turns = static_cast<int>(std::max<i64>(1, ceil_div(load.longest_run, i64{c.slices} * c.spans)));
  const i64 share = ceil_div(w_bytes(problem), ctas_of(problem, c) * c.warps());
  c.prefetch = config.number("prefetch") * static_cast<int>(round_up(share, 128));
  return c;
}

bool can_cut(const LinearProblem& problem, const BandConfig& c) {
  return std::gcd(c.format.group, problem.shape().cols) % c.span_cols() == 0 &&
         i64{c.cluster - 1} * c.x_cols < problem.shape().cols &&
         i64{c.x_tokens} * c.x_cols * 2 < problem.target.shared_bytes &&
         c.strips() <= kernels::kWarpSize;
}

bool is_valid(const LinearProblem& problem, const BandConfig& c, const Load& load, int resident) {
  const int held = (c.copied != 0 ? 1 : c.spans) * (c.span * c.format.code_bits() + 3);
  const int registers = 24 + c.tokens * 3 / 2 + held + (c.format.code_bits() == 8 ? 24 : 0);
  const int warps = c.warps() * resident;
  return warps >= 4 && warps <= 32 && registers <= std::min<i64>(200, 512 / ceil_div(warps, 4)) &&
         c.slices % c.spans_per_block() == 0 && c.spans * c.span <= 16 &&
         (c.copied == 0 || (c.prefetch == 0 && c.spans <= 2)) &&
         ceil_div(load.longest_run, c.slices) <= kernels::kWarpSize - kernels::kBandRecordHead &&
         (c.spans == 1 || i64{c.spans - 1} * c.slices < load.longest_run) &&
         c.copies() < c.threads() &&
         i64{c.room()} * c.block_rows * c.block_cols < 2 * i64{problem.target.shared_bytes} &&
         (c.shared_bytes() + 1024) * resident <= problem.target.shared_bytes + 1024;
}

Candidate estimated(const LinearProblem& problem, const Config& config, const BandConfig& c,
                    const Load& load) {
  const int resident = config.number("resident");
  const auto steps = static_cast<double>(load.fullest_cta * c.span * resident);
  const double step_clocks = (c.format.code_bits() == 4 ? 68 : 90) + c.tokens + 12.0 / c.span;
  const double x_clocks = 2.0 * resident * c.x_tokens * c.x_cols / rates::kL2Bytes / 1.5;
  const double busy = x_clocks + 1.2 * steps * step_clocks / 4;
  const double longest = static_cast<double>(ceil_div(load.longest_run, c.slices) * c.span);
  const double waiting = 2.5 * longest * step_clocks + (c.copied != 0 ? 800 : 800.0 * c.turns);
  const double fixed = 1500 + 15 * c.slices + (c.cluster > 1 ? 900 : 0);
  const double clocks =
      rates::overlapped(rates::overlapped(busy, waiting), problem.memory_us * rates::kClocksPerUs);
  return {.config = config,
          .estimate_us = rates::kLaunchUs + (fixed + clocks) / rates::kClocksPerUs,
          .limits = {.memory_us = problem.memory_us,
                     .arithmetic_us = busy / rates::kClocksPerUs,
                     .latency_us = rates::kLaunchUs + (fixed + waiting) / rates::kClocksPerUs}};
}

std::vector<u32> records_of(const LinearProblem& problem, const BandConfig& c) {
  std::vector<u32> words;
  for (i64 cta = 0; cta < ctas_of(problem, c); ++cta) {
    for (int warp = 0; warp < c.warps(); ++warp) {
      const Run run = run_of(problem, c, cta, warp % c.strips());
      const std::size_t end = words.size() + c.record_words();
      words.insert(words.end(), {static_cast<u32>(run.first_block), static_cast<u32>(run.spans)});
      for (i64 span = warp / c.strips(); span < run.spans; span += c.slices) {
        const i64 block = run.columns[span / c.spans_per_block()];
        words.push_back(static_cast<u32>(block * c.block_cols % c.x_cols +
                                         span % c.spans_per_block() * c.span_cols()));
      }
      words.resize(end);
    }
  }
  return words;
}

class BandFamily final : public LinearFamily {
  std::string name() const override { return "band"; }
  bool reads(Quantization quantization) const override { return is_integer(quantization); }

  std::vector<Candidate> offer(const LinearProblem& problem, const Config& base) const override {
    if (problem.target.capability() < 90 || !problem.has_tensor_cores() ||
        !problem.has_blocks_of(kBandStripRows) || problem.batch > kMaxTokens) {
      return {};
    }
    SearchSpace cuts(base);
    cuts.vary("cluster", {1, 2, 4}).vary("resident", {1, 2});
    cuts.vary("span", {1, 2, 4}).vary("copied", {0, 1});
    std::vector<Candidate> found;
    for (const Config& cut : cuts.configs()) {
      const BandConfig bands = band_config(problem, cut);
      if (!can_cut(problem, bands)) continue;
      const Load load = load_of(problem, bands);
      SearchSpace space(cut);
      space.vary("slices", {1, 2, 3, 4, 6, 8, 12, 16}).vary("spans", {1, 2, 3, 4, 6, 8});
      space.vary("prefetch", {0, 1});
      for (const Config& config : space.configs()) {
        const BandConfig c = with_warps(problem, config, bands, load);
        if (is_valid(problem, c, load, config.number("resident")))
          found.push_back(estimated(problem, config, c, load));
      }
    }
    return found;
  }

  Plan build(const LinearProblem& problem, const Config& config, Binding binding) const override {
    const BandConfig bands = band_config(problem, config);
    const BandConfig c = with_warps(problem, config, bands, load_of(problem, bands));
    const PieceShape shape{c.tile_rows, c.tokens, 8, c.y_vector};
    KernelBuilder kernel = start_pieces(problem, config, binding, "BandConfig", shape);
    kernel.field("x_tokens", c.x_tokens);
    kernel.field("x_cols", c.x_cols);
    kernel.field("slices", c.slices);
    kernel.field("span", c.span);
    kernel.field("spans", c.spans);
    kernel.field("turns", c.turns);
    kernel.field("copied", c.copied);
    kernel.field("prefetch", c.prefetch);
    add_format(kernel, problem);
    add_linear_operands(kernel, problem);
    kernel.table("records", records_of(problem, c));
    kernel.constant("w_bytes", w_bytes(problem));
    require_alignment(kernel, problem, shape.x_vector, shape.y_vector);
    return std::move(kernel).finish({.grid = token_grid(ctas_of(problem, c), c.x_tokens),
                                     .threads = c.threads(),
                                     .shared_bytes = c.shared_bytes(),
                                     .ctas_per_sm = config.number("resident"),
                                     .cluster = c.cluster});
  }
};

}  // namespace

const Family& band_family() {
  static const BandFamily kFamily;
  return kFamily;
}

}  // namespace maskforge
