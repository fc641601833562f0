#include "generator/cuda/linear/band/schedule.h"

#include <bit>
#include <cstring>
#include <numeric>

namespace maskforge {
namespace {

using kernels::BandConfig;
using kernels::BandHead;
using kernels::BandStep;

constexpr i64 kVacancy = -1;

// All that the grouping reads.
kernels::PanelConfig as_panel(const BandConfig& c) {
  kernels::PanelConfig panel{c};
  panel.tile_rows = c.tile_rows;
  panel.tile_cols = c.tile_cols;
  panel.panel_cols = kernels::kBandPanelCols;
  panel.group = band_rows(c);
  return panel;
}

// In bytes through shared memory, which loads and products cost alike. What is loaded weighs more.
PanelCosts costs_of(const BandConfig& c) {
  return {.panel = 3.0 * c.panel_bytes(),
          .tile = (2.0 + c.tokens / 64.0) * c.tile_bytes() / members_of(c)};
}

// Each member's rows, a warpgroup's after another's. The longest goes where the least work is.
std::vector<i64> deal(const PanelRows& tiling, const BandConfig& c, std::vector<i64> rows) {
  std::ranges::stable_sort(rows, std::greater(), [&](i64 row) { return tiling.length(row); });
  std::vector<i64> places(band_rows(c), kVacancy);
  std::vector<i64> work(places.size() / c.rows);
  for (const i64 row : rows) {
    const auto load = [&](i64 place) {
      const auto member = work.begin() + place / c.rows / c.row_parts * c.row_parts;
      return std::tuple(places[place] != kVacancy, std::reduce(member, member + c.row_parts),
                        work[place / c.rows]);
    };
    i64 best = 0;
    for (i64 place = 1; place < std::ssize(places); ++place) {
      if (load(place) < load(best)) best = place;
    }
    places[best] = row;
    work[best / c.rows] += tiling.length(row);
  }
  return places;
}

// Each member's bits, were this the first panel of a step.
struct Panel {
  i64 index = 0;
  std::array<u64, kernels::kMaxCluster> bits{};
};

std::vector<Panel> panels_of(const PanelRows& tiling, const BandConfig& c,
                             std::span<const i64> places) {
  std::map<i64, Panel> touched;
  for (i64 place = 0; place < std::ssize(places); ++place) {
    if (places[place] == kVacancy) continue;
    const i64 warpgroup = place / c.rows;
    for (const PanelRows::Tile& tile : tiling.tiles(places[place])) {
      const i64 column = warpgroup % c.row_parts * c.columns() + tile.col % c.panel_columns();
      Panel& panel = touched[tile.col / c.panel_columns()];
      panel.index = tile.col / c.panel_columns();
      panel.bits.at(warpgroup / c.row_parts) |=
          u64{1} << (column * c.lines() + place % c.rows * c.epilogue.sides() + tile.layer);
    }
  }
  std::vector<Panel> panels;
  for (const auto& [index, panel] : touched) panels.push_back(panel);
  return panels;
}

// Where each split's panels begin, and where the last one's end.
std::vector<std::size_t> cuts_of(const BandConfig& c, std::span<const Panel> panels) {
  const PanelCosts costs = costs_of(c);
  std::vector<double> middles;
  double total = 0;
  for (const Panel& panel : panels) {
    double cost = costs.panel;
    for (const u64 bits : panel.bits) cost += std::popcount(bits) * costs.tile;
    middles.push_back(total + cost / 2);
    total += cost;
  }
  std::vector<std::size_t> cuts;
  for (int split = 0; split <= c.splits; ++split)
    cuts.push_back(std::ranges::lower_bound(middles, total * split / c.splits) - middles.begin());
  return cuts;
}

struct Step {
  Panel tiles;  // of all its panels
  u64 word = 0;
  int panels = 0;

  // The members' rings run alike, since X lands in all at one offset.
  int bytes(const BandConfig& c) const {
    int most = 0;
    for (const u64 bits : tiles.bits) most = std::max(most, std::popcount(bits));
    return panels * c.panel_bytes() + most * c.tile_bytes();
  }

  Step with(const BandConfig& c, const Panel& panel) const {
    Step longer{tiles, word | BandStep::with_panel(panels, panel.index), panels + 1};
    for (int i = 0; i < kernels::kMaxCluster; ++i)
      longer.tiles.bits.at(i) |= panel.bits.at(i) << panels * c.panel_columns() * c.lines();
    return longer;
  }
};

// Even a split without work has a step.
std::vector<Step> steps_of(const BandConfig& c, std::span<const Panel> panels) {
  std::vector<Step> steps{Step().with(c, panels.empty() ? Panel() : panels.front())};
  for (const Panel& panel : panels.subspan(panels.empty() ? 0 : 1)) {
    Step& last = steps.back();
    if (last.panels < c.step_panels &&
        last.with(c, panel).bytes(c) <= std::min(kernels::kRingBytes / 3, c.inboxes_offset())) {
      last = last.with(c, panel);
    } else {
      steps.push_back(Step().with(c, panel));
    }
  }
  return steps;
}

void place_in_ring(const BandConfig& c, std::vector<Step>& steps) {
  std::vector<Range> taken;
  i64 awaited = -1;
  i64 left = 0;
  for (const Step& step : steps) left += step.bytes(c);
  i64 last_in_inboxes = 0;
  for (i64 i = 0; i < std::ssize(steps); ++i) {
    const i64 bytes = steps[i].bytes(c);
    const i64 limit = left <= c.inboxes_offset() ? c.inboxes_offset() : kernels::kRingBytes;
    const i64 offset = i > 0 && taken.back().end + bytes <= limit ? taken.back().end : 0;
    if (offset + bytes > c.inboxes_offset()) last_in_inboxes = i;
    left -= bytes;
    awaited = std::max(awaited, i - kernels::kMaxBandWait);
    for (i64 earlier = awaited + 1; earlier < i; ++earlier) {
      if (taken[earlier].begin < offset + bytes && offset < taken[earlier].end) awaited = earlier;
    }
    taken.push_back({offset, offset + bytes});
    steps[i].word |= BandStep::word_of(offset, awaited < 0 ? 0 : i - awaited, steps[i].panels);
  }
  for (i64 i = 0; i <= awaited; ++i) steps[i].word |= BandStep::kAwaited;
  // Under compute-sanitizer, arriving at the cluster's barrier blocks until the producers have
  // ended, so by then they must wait for nothing more.
  steps[std::max(last_in_inboxes, awaited)].word |= BandStep::kFreesInboxes;
  steps.back().word |= BandStep::kLast;
}

// `col` is the split's first, in tiles.
BandHead head_of(const PanelRows& tiling, const BandConfig& c, std::span<const i64> places,
                 i64 col) {
  BandHead head{};
  std::ranges::fill(head.first_output, BandHead::kNoOutput);
  for (i64 place = 0; place < std::ssize(places); ++place) {
    if (places[place] == kVacancy) continue;
    head.first_output[place] = places[place] * c.tile_rows;
    std::vector<PanelRows::Tile> tiles = tiling.tiles(places[place]);
    std::ranges::reverse(tiles);
    for (const PanelRows::Tile& tile : tiles) {
      if (tile.col < col) continue;
      const i64 block = tile.offset / c.block_rows / c.block_cols;
      head.first_tile[place * c.epilogue.sides() + tile.layer] =
          (block * c.block_cols + tile.offset % c.block_cols) / c.tile_cols;
    }
  }
  return head;
}

std::vector<std::vector<i64>> bands_of(const PanelRows& tiling, const BandConfig& c, i64 count) {
  std::vector<std::vector<i64>> bands;
  for (RowGroup& group : group_rows(tiling, as_panel(c), costs_of(c), count))
    bands.push_back(std::move(group.rows));
  std::size_t next = 0;
  for (i64 row = 0; row < tiling.rows(); ++row) {
    if (tiling.length(row) > 0) continue;
    while (std::ssize(bands.at(next)) == band_rows(c)) ++next;
    bands[next].push_back(row);
  }
  return bands;
}

}  // namespace

PanelRows rows_of(const LinearProblem& problem, const BandConfig& c) {
  return {{problem.mask, {c.tile_rows, c.tile_cols}}, as_panel(c), problem.shape().rows};
}

BandTable band_table(const LinearProblem& problem, const BandConfig& c, i64 bands) {
  const PanelRows tiling = rows_of(problem, c);
  const i64 member_rows = i64{c.rows} * c.row_parts;
  BandTable table;
  std::vector<std::pair<BandHead, std::vector<BandStep>>> ctas;
  for (const std::vector<i64>& rows : bands_of(tiling, c, bands)) {
    const std::vector<i64> places = deal(tiling, c, rows);
    const std::vector<Panel> panels = panels_of(tiling, c, places);
    const std::vector<std::size_t> cuts = cuts_of(c, panels);
    const std::size_t first = ctas.size();
    ctas.resize(first + i64{members_of(c)} * c.splits);
    for (int split = 0; split < c.splits; ++split) {
      const auto own = std::span(panels).subspan(cuts[split], cuts[split + 1] - cuts[split]);
      std::vector<Step> steps = steps_of(c, own);
      place_in_ring(c, steps);
      for (i64 member = 0; member < members_of(c); ++member) {
        auto& [head, own_steps] = ctas[first + member * c.splits + split];
        head = head_of(tiling, c, std::span(places).subspan(member * member_rows, member_rows),
                       own.empty() ? 0 : own.front().index * c.panel_columns());
        for (const Step& step : steps) own_steps.push_back({step.tiles.bits.at(member), step.word});
      }
      table.steps_per_cta = std::max(table.steps_per_cta, std::ssize(steps));
    }
  }
  if (table.steps_per_cta > kernels::kMaxBandSteps)
    fail("a band has {} steps", table.steps_per_cta);
  const std::size_t stride = (sizeof(BandHead) + table.steps_per_cta * sizeof(BandStep)) / 4;
  table.words.resize(ctas.size() * stride);
  for (std::size_t i = 0; i < ctas.size(); ++i) {
    const auto& [head, steps] = ctas[i];
    std::memcpy(&table.words[i * stride], &head, sizeof(head));
    std::memcpy(&table.words[i * stride + sizeof(head) / 4], steps.data(),
                steps.size() * sizeof(BandStep));
  }
  return table;
}

}  // namespace maskforge
