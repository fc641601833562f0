#include <algorithm>
#include <unordered_set>

#include "base/limits.h"
#include "base/random.h"
#include "maskforge/patterns.h"
#include "problem/mask/patterns/builder.h"

namespace maskforge::patterns {
namespace {

i64 count_nodes(Shape shape, Shape block) {
  const Shape grid = checked_grid(shape, block);
  return std::min(grid.rows, grid.cols);
}

// `neighbours_of(node, add)` calls `add` with each.
template <class Neighbours>
Mask from_graph(Shape shape, Shape block, Neighbours neighbours_of) {
  const i64 nodes = count_nodes(shape, block);
  const Shape grid = grid_of(shape, block);
  return from_ranges(shape, block, [&](i64 block_row, std::vector<Range>& ranges) {
    const auto add = [&](i64 node) {
      ranges.push_back(
          {ceil_div(node * grid.cols, nodes), ceil_div((node + 1) * grid.cols, nodes)});
    };
    add(block_row * nodes / grid.rows);
    neighbours_of(block_row * nodes / grid.rows, add);
  });
}

// Each two of `ends` are an edge.
Mask from_edges(Shape shape, Shape block, const std::vector<i32>& ends) {
  std::vector<std::vector<i32>> neighbours(count_nodes(shape, block));
  for (std::size_t i = 0; i < ends.size(); ++i) neighbours[ends[i]].push_back(ends[i ^ 1]);
  return from_graph(shape, block, [&](i64 node, const auto& add) {
    for (const i32 other : neighbours[node]) add(other);
  });
}

}  // namespace

Mask barabasi_albert(Shape shape, Shape block, i64 links, u64 seed) {
  const i64 nodes = count_nodes(shape, block);
  check_count("number of links", links, 0, nodes - 1);
  check_blocks(nodes + links * (2 * nodes - links - 1));
  Random random(seed);
  // A node is in this list once for each of its edges, so a draw from it prefers by degree.
  std::vector<i32> ends;
  std::vector<i32> last_joined_by(nodes, -1);
  for (i32 node = 1; node < nodes; ++node) {
    const i64 known = std::ssize(ends);
    for (i32 joined = 0; joined < std::min<i64>(links, node);) {
      const i32 other = node <= links ? joined : ends[random.below(known)];
      if (std::exchange(last_joined_by[other], node) == node) continue;
      ends.insert(ends.end(), {node, other});
      ++joined;
    }
  }
  return from_edges(shape, block, ends);
}

Mask watts_strogatz(Shape shape, Shape block, i64 links, double rewire, u64 seed) {
  const i64 nodes = count_nodes(shape, block);
  check_count("number of links", links, 0, (nodes - 1) / 2);
  check_share("probability of rewiring", rewire);
  check_blocks(nodes * (2 * links + 1));
  const auto key = [nodes](i64 a, i64 b) { return std::min(a, b) * nodes + std::max(a, b); };
  std::vector<i32> ends;
  std::unordered_set<i64> edges;
  for (i64 distance = 1; distance <= links; ++distance) {
    for (i32 node = 0; node < nodes; ++node) {
      ends.insert(ends.end(), {node, static_cast<i32>((node + distance) % nodes)});
      edges.insert(key(node, ends.back()));
    }
  }
  // In a graph that is all but full, an edge that finds no free place stays where it is.
  constexpr int kTries = 64;
  Random random(seed);
  for (std::size_t i = 0; i < ends.size(); i += 2) {
    if (random.symmetric() + 1 >= 2 * rewire) continue;
    for (int tries = 0; tries < kTries; ++tries) {
      const auto other = static_cast<i32>(random.below(nodes));
      if (other == ends[i] || !edges.insert(key(ends[i], other)).second) continue;
      edges.erase(key(ends[i], std::exchange(ends[i + 1], other)));
      break;
    }
  }
  return from_edges(shape, block, ends);
}

Mask butterfly(Shape shape, Shape block, i64 levels) {
  const i64 nodes = count_nodes(shape, block);
  check_count("number of levels", levels, 0, 32);
  return from_graph(shape, block, [&](i64 node, const auto& add) {
    for (i64 level = 0; level < levels; ++level) {
      const i64 other = node ^ i64 { 1 } << level;
      if (other < nodes) add(other);
    }
  });
}

}  // namespace maskforge::patterns
