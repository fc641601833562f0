#include "generator/cuda/linear/panel/programs.h"

#include <algorithm>
#include <array>
#include <tuple>

namespace maskforge {
namespace {

using kernels::Copy;
using kernels::CopyMode;
using kernels::PanelConfig;
using kernels::Sharing;
using kernels::StepInfo;
using kernels::StepKind;

// One load of a panel, and the tiles that use it. Without tiles, it stands for doing nothing.
struct Item {
  u32 panel = 0;
  u64 bits = 0;
  std::vector<u32> tiles;
};

// What the CTAs of a cluster do at the same time.
using Pair = std::array<Item, 2>;

std::vector<Item> items_of(const PanelRows& tiling, const PanelConfig& c, const RowGroup& group) {
  std::vector<std::tuple<u32, int, u32>> tiles;  // panel, bit, index
  const kernels::TileShape tile = c.tile();
  const i64 block_cols = i64{c.tiles_across} * tile.value_cols();
  for (int slot = 0; slot < std::ssize(group.rows); ++slot) {
    for (const PanelRows::Tile& each : tiling.tiles(group.rows[slot])) {
      const i64 col = each.col;
      const i64 offset = each.offset;
      tiles.emplace_back(col / c.tiles_per_panel(),
                         (col % c.tiles_per_panel() * c.stack() + each.layer) * c.group + slot,
                         offset / block_cols / tile.value_rows() * c.tiles_across +
                             offset % block_cols / tile.value_cols());
    }
  }
  std::ranges::sort(tiles);

  const int maximum = max_tiles_per_load(c);
  std::vector<Item> items;
  for (const auto& [panel, bit, index] : tiles) {
    if (items.empty() || items.back().panel != panel || std::ssize(items.back().tiles) == maximum) {
      items.push_back({.panel = panel});
    }
    items.back().bits |= u64{1} << bit;
    items.back().tiles.push_back(index);
  }
  return items;
}

// Panels that both CTAs need make a pair, and the others pair up as they come. Pairs in which one
// CTA rests go last, so a shared panel has the same offset in both CTAs' steps.
std::vector<Pair> align_items(const std::vector<Item>& first, const std::vector<Item>& second) {
  std::vector<Pair> pairs;
  std::array<std::vector<Item>, 2> own;
  auto a = first.begin();
  auto b = second.begin();
  while (a != first.end() || b != second.end()) {
    if (b == second.end() || (a != first.end() && a->panel < b->panel)) {
      own[0].push_back(*a++);
    } else if (a == first.end() || b->panel < a->panel) {
      own[1].push_back(*b++);
    } else {
      pairs.push_back({*a++, *b++});
    }
  }
  const std::size_t count = std::max(own[0].size(), own[1].size());
  for (auto& items : own) items.resize(count);
  for (std::size_t i = 0; i < count; ++i) pairs.push_back({own[0][i], own[1][i]});
  std::ranges::stable_sort(pairs, {}, [](const Pair& pair) {
    return std::pair(pair[0].tiles.empty() || pair[1].tiles.empty(), pair[0].panel + pair[1].panel);
  });
  return pairs;
}

// Writes the programs of one cluster side by side.
class JobWriter {
 public:
  JobWriter(const PanelConfig& config, int step_panels, std::vector<u32>& words, PanelJob& job)
      : c_(config),
        step_panels_(std::min(step_panels, 64 / config.bits_per_panel())),
        words_(words),
        job_(job) {}

  void multiply(std::span<const Pair> pairs) {
    while (!pairs.empty()) {
      std::size_t count = 1;
      while (count < pairs.size() && fits(pairs.first(count + 1))) ++count;
      multiply_step(pairs.first(count));
      pairs = pairs.subspan(count);
    }
  }

  void output(std::span<const i64> first, std::span<const i64> second) {
    const std::size_t count = std::max(first.size(), second.size());
    for (std::size_t done = 0; done < count; done += c_.output_rows()) {
      const bool last = done + c_.output_rows() >= count;
      output_step({part(first, done, c_.output_rows()), part(second, done, c_.output_rows())},
                  c_.output_rows(), last ? StepKind::last_output : StepKind::output);
    }
  }

  void empty_rows(std::span<const i64> first, std::span<const i64> second) {
    const bool zeros = writes_zeros(c_);
    const std::size_t batch = zeros ? kernels::kMaxStepList : c_.output_rows();
    for (std::size_t done = 0; done < std::max(first.size(), second.size()); done += batch) {
      output_step({part(first, done, batch), part(second, done, batch)}, zeros ? 1 : batch,
                  zeros ? StepKind::zeros : StepKind::last_output);
    }
  }

 private:
  struct Size {
    int panels = 0;
    int tiles = 0;
  };

  static std::span<const i64> part(std::span<const i64> rows, std::size_t first,
                                   std::size_t count) {
    rows = rows.subspan(std::min(first, rows.size()));
    return rows.first(std::min(count, rows.size()));
  }

  void output_step(std::array<std::span<const i64>, 2> rows, std::size_t distinct, StepKind kind) {
    PanelStep& step = job_.steps.emplace_back();
    for (int rank = 0; rank < c_.cluster(); ++rank) {
      const auto count = static_cast<int>(std::min(distinct, rows[rank].size()));
      step.bytes = std::max(step.bytes, count * (c_.output_bytes() + c_.addends_pitch()));
      step.stored_bytes = std::max<int>(step.stored_bytes, rows[rank].size() * c_.output_bytes());
      step.starts[rank] = words_.size();
      words_.insert(words_.end(), {0, 0, StepInfo::of(kind, count, rows[rank].size()).word});
      for (const i64 row : rows[rank]) words_.push_back(row * c_.outputs());
    }
  }

  static Size size_of(std::span<const Pair> step, int rank) {
    Size size;
    for (const Pair& pair : step) {
      size.panels += pair[rank].tiles.empty() ? 0 : 1;
      size.tiles += static_cast<int>(pair[rank].tiles.size());
    }
    return size;
  }

  int span_of(std::span<const Pair> step) const {
    const auto bytes = [&](Size size) {
      return size.panels * c_.panel_bytes() + size.tiles * c_.tile_bytes();
    };
    return std::max(bytes(size_of(step, 0)), bytes(size_of(step, 1)));
  }

  bool fits(std::span<const Pair> step) const {
    const int tiles = std::max(size_of(step, 0).tiles, size_of(step, 1).tiles);
    return std::ssize(step) <= step_panels_ && std::ssize(step) + tiles <= kernels::kMaxStepList &&
           span_of(step) <= kernels::kMaxStepBytes;
  }

  void multiply_step(std::span<const Pair> step) {
    job_.steps.push_back({.bytes = span_of(step)});
    for (int rank = 0; rank < c_.cluster(); ++rank) {
      // The CTAs alternate in issuing what they share.
      const auto copy = [&](u32 index, bool shared) {
        if (!shared) return Copy::of(index, CopyMode::own).word;
        const bool issues = shared_copies_[rank]++ % 2 == rank;
        return Copy::of(index, issues ? CopyMode::for_pair : CopyMode::by_partner).word;
      };
      u64 bits = 0;
      std::vector<u32> panels;
      std::vector<u32> tiles;
      for (const Pair& pair : step) {
        const Item& item = pair[rank];
        const Item& partner = pair[1 - rank];
        if (item.tiles.empty()) continue;
        bits |= item.bits << panels.size() * c_.bits_per_panel();
        panels.push_back(copy(item.panel, c_.sharing == Sharing::x && !partner.tiles.empty() &&
                                              partner.panel == item.panel));
        for (const u32 tile : item.tiles) tiles.push_back(copy(tile, c_.sharing == Sharing::w));
      }
      const StepInfo info = StepInfo::of(StepKind::multiply, panels.size(), tiles.size());
      job_.steps.back().starts[rank] = words_.size();
      words_.insert(words_.end(),
                    {static_cast<u32>(bits), static_cast<u32>(bits >> 32), info.word});
      words_.insert(words_.end(), panels.begin(), panels.end());
      words_.insert(words_.end(), tiles.begin(), tiles.end());
    }
  }

  const PanelConfig& c_;
  int step_panels_;
  std::vector<u32>& words_;
  PanelJob& job_;
  std::array<int, 2> shared_copies_{};
};

}  // namespace

void write_programs(const PanelRows& tiling, const PanelConfig& config,
                    std::span<const RowGroup> groups, int step_panels, int zeros_at,
                    PanelPrograms& programs) {
  const std::size_t per_job = config.groups_per_job();
  for (std::size_t i = 0; i < groups.size(); i += per_job) {
    const RowGroup& first = groups[i];
    const RowGroup& second = groups[i + per_job - 1];
    const std::vector<Pair> pairs =
        align_items(items_of(tiling, config, first), items_of(tiling, config, second));
    // Any output but zeros needs the accumulators to be clear.
    const std::size_t early =
        writes_zeros(config) && !first.empty_rows.empty() ? pairs.size() * zeros_at / 2 : 0;
    PanelJob written{.cost = std::max(first.cost, second.cost)};
    JobWriter job(config, step_panels, programs.words, written);
    job.multiply(std::span(pairs).first(early));
    job.empty_rows(first.empty_rows, second.empty_rows);
    job.multiply(std::span(pairs).subspan(early));
    job.output(first.rows, second.rows);
    if (!written.steps.empty()) programs.jobs.push_back(std::move(written));
  }
}

}  // namespace maskforge
