#include "generator/cuda/linear/band/space.h"

#include "generator/cuda/estimate.h"
#include "generator/cuda/linear/band/schedule.h"
#include "generator/cuda/tensor_maps.h"

namespace maskforge {

using kernels::BandConfig;
using kernels::Feed;
using kernels::kBandPanelCols;
using kernels::Sharing;

namespace {

// With more, a persistent kernel is better, which overlaps a tile's end with the next one's start.
constexpr int kMaxWaves = 2;
constexpr int kMaxCluster = 4;
// The registers that a consumer needs besides its accumulators and fragments.
constexpr int kWorkingRegisters = 26;

i64 panels_of(const LinearProblem& problem) {
  return ceil_div(problem.shape().cols, kBandPanelCols);
}

bool suits_band(const LinearProblem& problem) {
  return suits_tma(problem) && problem.has_blocks_of(32) && problem.shape().rows % 8 == 0 &&
         problem.batch >= 32 && problem.mask.blocks() > 0 &&
         panels_of(problem) <= kernels::kMaxBandSteps;
}

i64 tile_rows_of(const LinearProblem& problem, const BandConfig& c) {
  return ceil_div(problem.shape().rows, c.tile_rows);
}

// Four warpgroups are slower than two. Narrow products need X in registers, and a step of two
// panels pays only while it is small.
bool is_useful(const LinearProblem& problem, const BandConfig& c) {
  return c.slabs() >= 1 && c.slabs() <= 2 && c.warpgroups() <= 2 &&
         (c.warpgroups() == 2 || c.tokens == 64) && c.cluster() <= kMaxCluster &&
         c.cluster_tokens() <= std::max<i64>(64, problem.batch) &&
         (c.feed == Feed::registers || c.tile_rows == 64) &&
         (c.step_panels == 1 || c.tokens * c.tile_cols <= 4096) && c.splits <= panels_of(problem);
}

bool fits(const BandConfig& c) {
  const int fragments = c.feed == Feed::registers ? c.slabs() * c.columns() * c.tile_cols / 4 : 0;
  const int accumulators = c.lines() * c.slabs() * c.tile_rows / 2;
  const int fullest_panel =
      c.panel_bytes() + c.row_parts * c.lines() * c.panel_columns() * c.tile_bytes();
  return accumulators + fragments + kWorkingRegisters <=
             kernels::consumer_registers(c.warpgroups()) &&
         c.row_parts * c.lines() * c.columns() <= 64 &&
         fullest_panel <= std::min(kernels::kRingBytes / 2, c.inboxes_offset());
}

// That a CTA of so many rows walks, were the blocks placed at random. One of the rows has so large
// a share of its blocks.
double walked_panels(const LinearProblem& problem, const BandConfig& c, double rows,
                     double first_density) {
  const double blocks =
      std::max(1.0, rows * members_of(c) * c.epilogue.sides() * c.tile_rows / c.block_rows);
  const double passed = std::pow(1 - problem.mask.density(), blocks - 1) * (1 - first_density);
  const double touched = 1 - std::pow(passed, std::max(1, kBandPanelCols / c.block_cols));
  return std::max(1.0, touched * static_cast<double>(panels_of(problem)) / c.splits);
}

Candidate estimated(const LinearProblem& problem, const Config& config, const BandConfig& c,
                    const PanelRows::Summary& mask) {
  const i64 bands = band_count(problem, c, config);
  const auto ctas =
      static_cast<double>(bands * c.cluster() * ceil_div(problem.batch, c.cluster_tokens()));
  const auto all_rows = static_cast<double>(tile_rows_of(problem, c));
  const double mean_rows = all_rows / static_cast<double>(bands * members_of(c));
  const double length = static_cast<double>(mask.tiles) / all_rows;
  const auto longest = static_cast<double>(mask.longest_row);

  // Of the busiest CTA. Bands with a row more than the others get the short ones.
  const double rows = std::lerp(mean_rows, std::ceil(mean_rows), 0.32);
  const double tiles =
      std::max(rows * length, 1.17 * longest + 0.74 * (rows - 1) * length) / c.splits;
  const auto full_row =
      static_cast<double>(panels_of(problem) * c.panel_columns() * c.epilogue.sides());
  const double panels = walked_panels(problem, c, rows, std::min(1.0, longest / full_row));
  const double x_bytes = panels * c.panel_bytes();
  const double w_bytes = tiles * c.tile_bytes();
  const double products = w_bytes * c.tokens / rates::kWgmmaFlop;
  const double steps = panels / c.step_panels;
  // Warpgroups that split the rows wait for each other.
  const double own_share = c.row_parts == 1 ? 1 : 0.5 + 0.77 / std::sqrt(rows);
  const double each_panel = 13 * c.panel_columns() * c.lines() +
                            (c.feed == Feed::registers ? 0.97 * c.tokens / c.token_parts : 0);
  const double control = steps * (96 + (c.sharers > 1 ? 43 : 0)) + panels * each_panel +
                         own_share * (23 * tiles + 0.87 * products / c.token_parts);
  const double walk =
      rates::overlapped_at(5, 0.0047 * (x_bytes + w_bytes), 1.23 * products, control);
  const double sums = std::ceil(mean_rows) * c.tile_rows * c.tokens * c.epilogue.sides();
  constexpr rates::EpilogueCosts kEpilogue{.activation = 0.61, .residual = 0.14};
  const double each_sum = 0.03 + kEpilogue.of(c.epilogue) / c.epilogue.sides();
  const double ends = 4000 + (c.sharers > 1 ? 200 : 0) + 0.041 * (x_bytes + w_bytes) / steps +
                      each_sum * sums / c.splits + rates::addends_wait_clocks(c.epilogue) +
                      (c.splits > 1 ? 300 + 0.23 * sums * (c.splits - 1) / c.splits : 0);

  const double x_read = ctas * walked_panels(problem, c, rows, problem.mask.density()) *
                        c.panel_bytes() / members_of(c);
  const double w_read =
      ctas * mean_rows * length / c.splits * c.tile_bytes() * members_of(c) / c.sharers;
  const double l2 = rates::l2_clocks(problem.target, x_read, w_read);
  const double x_reads =
      c.feed == Feed::registers ? x_bytes * c.row_parts : tiles * c.tokens * c.tile_cols * 2;
  const double shared = (x_bytes + x_reads + w_bytes * (1 + c.tokens / 64.0)) / rates::kSharedBytes;
  const double waves = config.number("waves");
  const double waves_us = waves / rates::kClocksPerUs;
  return {.config = config,
          .estimate_us = rates::estimate_us({ends * (1 + 0.83 * (waves - 1)), walk * waves, l2},
                                            problem.memory_us),
          .limits = {.memory_us = problem.memory_us,
                     .l2_us = l2 / rates::kClocksPerUs,
                     .shared_us = waves_us * shared,
                     .arithmetic_us = waves_us * products,
                     .latency_us = waves_us * (control + ends),
                     .l2_bytes = x_read + w_read}};
}

}  // namespace

i64 band_count(const LinearProblem& problem, const BandConfig& c, const Config& config) {
  const i64 clusters = config.number("waves") *
                       (rates::reached_processors(problem.processors(), c.cluster()) / c.cluster());
  return std::min(clusters / ceil_div(problem.batch, c.cluster_tokens()),
                  ceil_div(tile_rows_of(problem, c), members_of(c)));
}

BandConfig band_config(const LinearProblem& problem, const Config& config) {
  BandConfig c{problem.kernel};
  c.tile_rows = tile_side(c.block_rows, 64);
  c.tile_cols = tile_side(c.block_cols, kBandPanelCols);
  c.step_panels = config.number("step_panels");
  c.tokens = config.number("tokens");
  c.token_parts = config.number("token_parts");
  c.row_parts = config.number("row_parts");
  c.splits = config.number("splits");
  c.sharing = config.choice<Sharing>("sharing");
  c.sharers = c.sharing == Sharing::none ? 1 : 2;
  c.feed = config.choice<Feed>("feed");
  const i64 warpgroups = band_count(problem, c, config) * members_of(c) * c.row_parts;
  // More would fit no registers.
  constexpr i64 kTooManyRows = 32;
  c.rows = static_cast<int>(
      warpgroups == 0 ? kTooManyRows
                      : std::min(kTooManyRows, ceil_div(tile_rows_of(problem, c), warpgroups)));
  // Wide pieces make longer stores, and narrow ones are dealt more evenly.
  c.piece_outputs = c.splits == 1 || c.rows * c.tile_rows >= 64 * c.splits ? 32 : 16;
  return c;
}

void offer_bands(const LinearProblem& problem, SearchSpace space, Candidates& found) {
  if (!suits_band(problem)) return;
  space.vary("tokens", {64, 128, 256}).vary("token_parts", {1, 2}).vary("row_parts", {1, 2});
  space.vary("splits", {1, 2, 3, 4}).vary("sharing", std::array{"none", "x", "w"});
  space.vary("feed", std::array{"registers", "shared"}).vary("step_panels", {1, 2});
  std::optional<PanelRows::Summary> mask;
  for (Config config : space.configs()) {
    for (int waves = 1; waves <= kMaxWaves; ++waves) {
      const BandConfig c = band_config(problem, config.set("waves", waves));
      if (!is_useful(problem, c)) break;
      if (!fits(c)) continue;
      if (!mask) mask = rows_of(problem, c).summary();
      found.push_back(estimated(problem, config, c, *mask));
      break;
    }
  }
}

}  // namespace maskforge
