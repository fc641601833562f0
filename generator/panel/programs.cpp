#include "generator/panel/programs.h"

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
using Turn = std::array<Item, 2>;

std::vector<Item> items_of(const Tiling& tiling, const PanelConfig& c, const RowGroup& group) {
  std::vector<std::tuple<u32, int, u32>> tiles;  // panel, bit, index
  const i64 block_cols = i64{c.tiles_across} * c.tile_cols;
  for (int slot = 0; slot < std::ssize(group.rows); ++slot) {
    for (const auto [col, offset] : tiling.tiles(group.rows[slot])) {
      tiles.emplace_back(
          col / c.tiles_per_panel(), col % c.tiles_per_panel() * c.group + slot,
          offset / block_cols / c.tile_rows * c.tiles_across + offset % block_cols / c.tile_cols);
    }
  }
  std::ranges::sort(tiles);

  const int most = std::min(kernels::kMaxStepCopies - 1,
                            (kernels::kMaxStepBytes - c.panel_bytes()) / c.tile_bytes());
  std::vector<Item> items;
  for (const auto& [panel, bit, index] : tiles) {
    if (items.empty() || items.back().panel != panel || std::ssize(items.back().tiles) == most) {
      items.push_back({.panel = panel});
    }
    items.back().bits |= u64{1} << bit;
    items.back().tiles.push_back(index);
  }
  return items;
}

// Panels that both CTAs need share a turn, and the others pair up as they come. Turns in which one
// CTA rests go last, so a shared panel has the same place in both CTAs' steps.
std::vector<Turn> align_items(const std::vector<Item>& first, const std::vector<Item>& second) {
  std::vector<Turn> turns;
  std::array<std::vector<Item>, 2> own;
  auto a = first.begin();
  auto b = second.begin();
  while (a != first.end() || b != second.end()) {
    if (b == second.end() || (a != first.end() && a->panel < b->panel)) {
      own[0].push_back(*a++);
    } else if (a == first.end() || b->panel < a->panel) {
      own[1].push_back(*b++);
    } else {
      turns.push_back({*a++, *b++});
    }
  }
  const std::size_t count = std::max(own[0].size(), own[1].size());
  for (auto& items : own) items.resize(count);
  for (std::size_t i = 0; i < count; ++i) turns.push_back({own[0][i], own[1][i]});
  std::ranges::stable_sort(turns, {}, [](const Turn& turn) {
    return std::pair(turn[0].tiles.empty() || turn[1].tiles.empty(), turn[0].panel + turn[1].panel);
  });
  return turns;
}

// Writes the programs of one cluster side by side.
class JobWriter {
 public:
  JobWriter(const PanelConfig& config, int step_panels)
      : c_(config), step_panels_(std::min(step_panels, 64 / config.bits_per_panel())) {}

  void multiply(std::span<const Turn> turns) {
    while (!turns.empty()) {
      std::size_t count = 1;
      while (count < turns.size() && fits(turns.first(count + 1))) ++count;
      multiply_step(turns.first(count));
      turns = turns.subspan(count);
    }
  }

  // Rows are taken a group at a time, and the sums are cleared after each.
  void output(const std::vector<i64>& first, const std::vector<i64>& second) {
    const std::size_t count = std::max(first.size(), second.size());
    for (std::size_t i = 0; i < count; ++i) {
      StepInfo info = StepInfo::of(StepKind::output, 0, 0, c_.output_bytes() + c_.bias_bytes());
      if (i + 1 == count || (i + 1) % c_.group == 0) info.word |= StepInfo::kClearsSums;
      for (int rank = 0; rank < c_.cluster(); ++rank) {
        const std::vector<i64>& rows = rank == 0 ? first : second;
        const u32 column = i < rows.size() ? rows[i] * c_.tile_rows : kernels::kNoColumn;
        words_[rank].insert(words_[rank].end(), {column, 0, info.word});
      }
    }
  }

  // The last step is an output, whose info is its last word.
  void append_to(PanelPrograms& programs, double cost) {
    if (words_[0].empty()) return;
    PanelJob& job = programs.jobs.emplace_back(PanelJob{.cost = cost});
    for (int rank = 0; rank < c_.cluster(); ++rank) {
      words_[rank].back() |= StepInfo::kEndsProgram;
      job.programs.push_back(programs.words.size());
      programs.words.insert(programs.words.end(), words_[rank].begin(), words_[rank].end());
    }
  }

 private:
  struct Size {
    int panels = 0;
    int tiles = 0;
  };

  static Size size_of(std::span<const Turn> step, int rank) {
    Size size;
    for (const Turn& turn : step) {
      size.panels += turn[rank].tiles.empty() ? 0 : 1;
      size.tiles += static_cast<int>(turn[rank].tiles.size());
    }
    return size;
  }

  int span_of(std::span<const Turn> step) const {
    const auto bytes = [&](Size size) {
      return size.panels * c_.panel_bytes() + size.tiles * c_.tile_bytes();
    };
    return std::max(bytes(size_of(step, 0)), bytes(size_of(step, 1)));
  }

  bool fits(std::span<const Turn> step) const {
    const int tiles = std::max(size_of(step, 0).tiles, size_of(step, 1).tiles);
    return std::ssize(step) <= step_panels_ &&
           std::ssize(step) + tiles <= kernels::kMaxStepCopies &&
           span_of(step) <= kernels::kMaxStepBytes;
  }

  void multiply_step(std::span<const Turn> step) {
    for (int rank = 0; rank < c_.cluster(); ++rank) {
      // The CTAs take turns to issue what they share.
      const auto copy = [&](u32 index, bool shared) {
        if (!shared) return Copy::of(index, CopyMode::own).word;
        const bool issues = shared_copies_[rank]++ % 2 == rank;
        return Copy::of(index, issues ? CopyMode::for_pair : CopyMode::by_partner).word;
      };
      u64 bits = 0;
      std::vector<u32> panels;
      std::vector<u32> tiles;
      for (const Turn& turn : step) {
        const Item& item = turn[rank];
        const Item& partner = turn[1 - rank];
        if (item.tiles.empty()) continue;
        bits |= item.bits << panels.size() * c_.bits_per_panel();
        panels.push_back(copy(item.panel, c_.sharing == Sharing::x && !partner.tiles.empty() &&
                                              partner.panel == item.panel));
        for (const u32 tile : item.tiles) tiles.push_back(copy(tile, c_.sharing == Sharing::w));
      }
      const StepInfo info =
          StepInfo::of(StepKind::multiply, panels.size(), tiles.size(), span_of(step));
      std::vector<u32>& words = words_[rank];
      words.insert(words.end(), {static_cast<u32>(bits), static_cast<u32>(bits >> 32), info.word});
      words.insert(words.end(), panels.begin(), panels.end());
      words.insert(words.end(), tiles.begin(), tiles.end());
    }
  }

  const PanelConfig& c_;
  int step_panels_;
  std::array<std::vector<u32>, 2> words_;
  std::array<int, 2> shared_copies_{};
};

}  // namespace

PanelPrograms write_programs(const Tiling& tiling, const PanelConfig& config,
                             std::span<const RowGroup> groups, int step_panels) {
  PanelPrograms programs;
  const std::size_t per_job = config.sharing == Sharing::x ? 2 : 1;
  for (std::size_t i = 0; i < groups.size(); i += per_job) {
    const RowGroup& first = groups[i];
    const RowGroup& second = groups[i + per_job - 1];
    JobWriter job(config, step_panels);
    // Empty rows go first: they are written while the first loads are on their way.
    job.output(first.empty_rows, second.empty_rows);
    job.multiply(align_items(items_of(tiling, config, first), items_of(tiling, config, second)));
    job.output(first.rows, second.rows);
    job.append_to(programs, std::max(first.cost, second.cost));
  }
  programs.words.resize(programs.words.size() + kernels::kWindowWords);
  return programs;
}

}  // namespace maskforge
