#include "generator/cuda/linear/panel/grouping.h"

#include <algorithm>
#include <bit>
#include <queue>

#include "base/random.h"

namespace maskforge {
namespace {

// Panels as bits. Very wide matrices are folded, which blurs the costs and nothing else.
using PanelSet = std::vector<u64>;
constexpr i64 kMaxWords = 16;

struct Row {
  i64 index = -1;  // a vacancy
  PanelSet panels;
  double cost = 0;  // without its panels
};

struct Group {
  std::vector<Row> rows;  // with vacancies, so that a move is a swap too
  PanelSet touched;
  PanelSet touched_once;
  double row_cost = 0;
  double cost = 0;

  void recount(double panel_cost) {
    touched.resize(rows.front().panels.size());
    touched_once.resize(touched.size());
    for (std::size_t i = 0; i < touched.size(); ++i) {
      u64 any = 0;
      u64 again = 0;
      for (const Row& row : rows) again |= std::exchange(any, any | row.panels[i]) & row.panels[i];
      touched[i] = any;
      touched_once[i] = any & ~again;
    }
    row_cost = 0;
    for (const Row& row : rows) row_cost += row.cost;
    cost = cost_after_swap(rows.front(), rows.front(), panel_cost);
  }

  double cost_after_swap(const Row& out, const Row& in, double panel_cost) const {
    int panels = 0;
    for (std::size_t i = 0; i < touched.size(); ++i) {
      panels += std::popcount((touched[i] & ~(touched_once[i] & out.panels[i])) | in.panels[i]);
    }
    return row_cost - out.cost + in.cost + panels * panel_cost;
  }
};

std::vector<Row> used_rows(const PanelRows& tiling, int tiles_per_panel, const PanelCosts& costs) {
  std::vector<Row> rows;
  std::size_t words = 1;
  for (i64 index = 0; index < tiling.rows(); ++index) {
    const auto tiles = tiling.tiles(index);
    if (tiles.empty()) continue;
    Row row{index, {}, static_cast<double>(tiles.size()) * costs.tile + costs.output};
    for (const Tiling::Tile& tile : tiles) {
      const std::size_t bit = tile.col / tiles_per_panel % (64 * kMaxWords);
      if (bit / 64 >= row.panels.size()) row.panels.resize(bit / 64 + 1);
      row.panels[bit / 64] |= u64{1} << bit % 64;
    }
    words = std::max(words, row.panels.size());
    rows.push_back(std::move(row));
  }
  for (Row& row : rows) row.panels.resize(words);
  return rows;
}

// Neighbours start out together, which is already best for banded and block-diagonal masks.
std::vector<Group> deal_in_order(std::vector<Row> rows, i64 count, int size, double panel_cost) {
  const Row vacancy{.panels = PanelSet(rows.empty() ? 1 : rows.front().panels.size())};
  std::vector<Group> groups(count);
  for (i64 i = 0; i < std::ssize(rows); ++i) {
    groups[i * count / std::ssize(rows)].rows.push_back(std::move(rows[i]));
  }
  for (Group& group : groups) {
    group.rows.resize(size, vacancy);
    group.recount(panel_cost);
  }
  return groups;
}

// Swaps rows to lower the sum of squared costs, which rewards both fewer panels and balance. Small
// steps uphill are allowed at first.
void anneal(std::vector<Group>& groups, double panel_cost, i64 max_work) {
  const i64 size = std::ssize(groups.front().rows);
  const i64 places = std::ssize(groups) * size;
  const i64 swaps = std::min(8 * places * places, max_work / std::ssize(groups.front().touched));
  Random random(0);
  for (i64 left = swaps; left > 0 && size > 1; --left) {
    const i64 first = random.below(places);
    const i64 second = random.below(places);
    Group& a = groups[first / size];
    Group& b = groups[second / size];
    Row& from_a = a.rows[first % size];
    Row& from_b = b.rows[second % size];
    if (&a == &b || from_a.index == from_b.index) continue;
    const double new_a = a.cost_after_swap(from_a, from_b, panel_cost);
    const double new_b = b.cost_after_swap(from_b, from_a, panel_cost);
    const double allowance = 1.5 * panel_cost * (a.cost + b.cost) * static_cast<double>(left) /
                             static_cast<double>(swaps);
    if (new_a * new_a + new_b * new_b < a.cost * a.cost + b.cost * b.cost + allowance) {
      std::swap(from_a, from_b);
      a.recount(panel_cost);
      b.recount(panel_cost);
    }
  }
}

// The CTAs of a cluster move in step, and save a load for every panel that both touch.
void pair_up(std::vector<Group>& groups, double panel_cost) {
  constexpr std::size_t kPartnersTried = 64;
  std::ranges::stable_sort(groups, std::greater(), &Group::cost);
  for (std::size_t first = 0; first < groups.size(); first += 2) {
    const Group& group = groups[first];
    const auto loss = [&](const Group& partner) {
      int shared = 0;
      for (std::size_t i = 0; i < group.touched.size(); ++i) {
        shared += std::popcount(group.touched[i] & partner.touched[i]);
      }
      return group.cost - partner.cost - shared * panel_cost / 2;
    };
    const auto partners =
        std::span(groups).subspan(first + 1, std::min(kPartnersTried, groups.size() - first - 1));
    const auto best = std::ranges::min_element(partners, {}, loss);
    std::rotate(partners.begin(), best, best + 1);
  }
}

void deal_empty_rows(const PanelRows& tiling, double cost, std::vector<RowGroup>& groups) {
  using Load = std::pair<double, std::size_t>;
  std::priority_queue<Load, std::vector<Load>, std::greater<>> lightest;
  for (std::size_t i = 0; i < groups.size(); ++i) lightest.emplace(groups[i].cost, i);
  for (i64 row = 0; row < tiling.rows(); ++row) {
    if (tiling.length(row) > 0) continue;
    const std::size_t index = lightest.top().second;
    lightest.pop();
    groups[index].empty_rows.push_back(row);
    lightest.emplace(groups[index].cost += cost, index);
  }
}

}  // namespace

std::vector<RowGroup> group_rows(const PanelRows& tiling, const kernels::PanelConfig& config,
                                 const PanelCosts& costs, i64 count, bool in_haste) {
  std::vector<Group> groups = deal_in_order(used_rows(tiling, config.tiles_per_panel(), costs),
                                            count, config.group, costs.panel);
  anneal(groups, costs.panel, in_haste ? 50'000 : 1'000'000);
  if (config.sharing == kernels::Sharing::x) pair_up(groups, costs.panel);

  std::vector<RowGroup> result;
  for (const Group& group : groups) {
    RowGroup& kept = result.emplace_back(RowGroup{.cost = group.cost});
    for (const Row& row : group.rows) {
      if (row.index >= 0) kept.rows.push_back(row.index);
    }
    std::ranges::sort(kept.rows);
  }
  deal_empty_rows(tiling, costs.output, result);
  return result;
}

}  // namespace maskforge
