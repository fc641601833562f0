#include "generator/cuda/wgrad/outer/cover.h"

#include <algorithm>
#include <array>

#include "templates/common/config.cuh"

namespace maskforge {
namespace {

struct Link {
  i32 node;
  i32 edge;
};

// Grows one job after another. It always adds the panel that brings the most tiles.
class Grower {
 public:
  explicit Grower(const TileGraph& graph)
      : rows_(graph.rows),
        has_halves_(graph.has_halves),
        nodes_(graph.nodes),
        links_(2 * graph.edges.size()),
        taken_(graph.edges.size()) {
    for (const auto& [row, col, offset] : graph.edges) ++nodes_[row].left, ++nodes_[col].left;
    i64 first = 0;
    for (Node& node : nodes_) node.first = std::exchange(first, first + node.left);
    for (i32 edge = 0; edge < std::ssize(graph.edges); ++edge) {
      const auto [row, col, offset] = graph.edges[edge];
      links_[nodes_[row].first + nodes_[row].links++] = {col, edge};
      links_[nodes_[col].first + nodes_[col].links++] = {row, edge};
    }
  }

  // Stops once there are more than `enough`.
  std::vector<TileJob> jobs(const JobLimits& limits, i64 enough) && {
    std::vector<TileJob> all;
    while (std::ssize(all) <= enough && seed() >= 0) all.push_back(grow(limits));
    return all;
  }

 private:
  struct Node {
    i64 first = 0;  // of its links, among which the taken ones are dropped when they are met
    i32 links = 0;
    i32 left = 0;  // tiles
    i32 gain = 0;  // those of them that lead into the job
    bool inside = false;
  };

  // Using up one panel after another keeps what is left dense, and few tiles are stranded.
  i32 seed() {
    constexpr i32 kWindow = 512;
    while (first_open_ < std::ssize(nodes_) && nodes_[first_open_].left == 0) ++first_open_;
    i32 best = -1;
    for (i32 i = first_open_; i < std::min<i64>(first_open_ + kWindow, std::ssize(nodes_)); ++i) {
      if (nodes_[i].left > 0 && (best < 0 || nodes_[i].left < nodes_[best].left)) best = i;
    }
    return best;
  }

  // Among equals: the other half of a panel that the job has, so that blocks stay whole; then one
  // of the kind that the job has fewer of; then the one with the least left.
  i32 best_candidate() {
    for (; max_gain_ > 0; --max_gain_) {
      i32 best = -1;
      i64 best_score = 0;
      for (const i32 index : by_gain_[max_gain_]) {
        const Node& node = nodes_[index];
        const bool scarce = index < rows_ ? more_rows_ <= 0 : more_rows_ >= 0;
        const bool completes = has_halves_ && nodes_[index ^ 1].inside;
        const i64 score = (i64{1 + (completes ? 2 : 0) + (scarce ? 1 : 0)} << 32) - node.left;
        if (!node.inside && score > best_score) best = index, best_score = score;
      }
      if (best >= 0) return best;
    }
    return -1;
  }

  void add(i32 index, TileJob& job, int& capacity) {
    Node& node = nodes_[index];
    node.inside = true;
    members_.push_back(index);
    more_rows_ += index < rows_ ? 1 : -1;
    Link* const links = &links_[node.first];
    for (i32 i = 0; i < node.links;) {
      const Link link = links[i];
      Node& other = nodes_[link.node];
      if (taken_[link.edge] != 0) {
        links[i] = links[--node.links];
        continue;
      }
      if (!other.inside) {
        by_gain_[++other.gain].push_back(link.node);
        max_gain_ = std::max(max_gain_, other.gain);
      } else if (capacity > 0) {
        job.push_back(link.edge);
        taken_[link.edge] = 1;
        --node.left, --other.left, --capacity;
      }
      ++i;
    }
  }

  TileJob grow(const JobLimits& limits) {
    TileJob job;
    for (int capacity = 2 * limits.pairs; capacity > 0 && std::ssize(members_) < limits.panels;) {
      i32 next = best_candidate();
      if (next < 0) {  // a connected part is complete
        capacity -= capacity % 2;
        next = capacity > 0 && std::ssize(members_) + 2 <= limits.panels ? seed() : -1;
        if (next < 0) break;
      }
      add(next, job, capacity);
    }
    for (const i32 index : members_) nodes_[index].inside = false;
    for (const i32 index : by_gain_[1]) nodes_[index].gain = 0;
    members_.clear();
    for (std::vector<i32>& nodes : by_gain_) nodes.clear();
    max_gain_ = more_rows_ = 0;
    return job;
  }

  i32 rows_;
  bool has_halves_;
  std::vector<Node> nodes_;
  std::vector<Link> links_;
  std::vector<char> taken_;
  i32 first_open_ = 0;
  std::vector<i32> members_;
  std::array<std::vector<i32>, kernels::kWarpSize + 1> by_gain_;  // that they have, or had
  i32 max_gain_ = 0;
  int more_rows_ = 0;
};

// From the least that could hold the tiles up to the given limits, by cost.
std::vector<JobLimits> ladder(const JobLimits& maximum, i64 min_pairs) {
  std::vector<JobLimits> rungs;
  for (JobLimits at{2, 1}; at.panels < maximum.panels || at.pairs < maximum.pairs;) {
    if (at.pairs >= min_pairs && at.panels * at.panels >= 4 * (2 * min_pairs - 1))
      rungs.push_back(at);
    const bool panel_is_cheaper =
        (at.panels + 1) * maximum.panel_clocks <= (at.pairs + 1) * maximum.pair_clocks;
    ++(at.pairs == maximum.pairs || (at.panels < maximum.panels && panel_is_cheaper) ? at.panels
                                                                                     : at.pairs);
  }
  return rungs;
}

}  // namespace

TileGraph::TileGraph(const Mask& mask, int side, std::span<const i32> slots) {
  const i64 down = mask.block().rows / side;
  const i64 across = mask.block().cols / side;
  rows = static_cast<i32>(mask.grid().rows * down);
  nodes = static_cast<i32>(rows + mask.grid().cols * across);
  has_halves = down % 2 == 0 && across % 2 == 0;
  edges.reserve(mask.blocks() * down * across);
  for (i32 row = 0; row < rows; ++row) {
    i64 block = mask.row_start()[row / down];
    for (const i64 col : mask.columns(row / down)) {
      const i64 first = (slots[block++] * down + row % down) * side * across;
      for (i64 i = 0; i < across; ++i)
        edges.push_back(
            {row, static_cast<i32>(rows + col * across + i), static_cast<u32>(first + i)});
    }
  }
}

std::vector<TileJob> cover_tiles(const TileGraph& graph, const JobLimits& limits, i64 at_once) {
  constexpr i64 kManyWaves = 8;  // then the last one matters little
  const Grower fresh(graph);
  std::vector<TileJob> best = Grower(fresh).jobs(limits, std::ssize(graph.edges));
  const i64 slots = round_up(std::ssize(best), at_once);
  if (best.empty() || slots > kManyWaves * at_once) return best;
  const std::vector<JobLimits> rungs = ladder(limits, ceil_div(std::ssize(graph.edges), 2 * slots));
  for (std::size_t low = 0, high = rungs.size(); low < high;) {
    const std::size_t middle = (low + high) / 2;
    std::vector<TileJob> jobs = Grower(fresh).jobs(rungs[middle], slots);
    if (std::ssize(jobs) <= slots) {
      best = std::move(jobs);
      high = middle;
    } else {
      low = middle + 1;
    }
  }
  return best;
}

// A tile takes two panels and one pair at most.
i64 max_jobs(i64 tiles, const JobLimits& limits, i64 at_once) {
  return round_up(ceil_div(tiles, std::min(limits.pairs, limits.panels / 2)), at_once);
}

}  // namespace maskforge
