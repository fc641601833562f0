#include "generator/cuda/wgrad/outer/jobs.h"

#include "generator/cuda/estimate.h"

namespace maskforge {
namespace {

using kernels::OuterConfig;

// Writes one job's record. A walk through each connected part pairs all its tiles but one at most:
// a node pairs up the tiles that are left to it, and passes an odd one on to its parent.
class JobWriter {
 public:
  JobWriter(const TileGraph& graph, const TileJob& job, std::span<u32> words) : words_(words) {
    std::vector<i32> nodes;
    const auto position_of = [&](i32 node) {
      const auto position = static_cast<u32>(std::ranges::find(nodes, node) - nodes.begin());
      if (position == nodes.size()) {
        const bool of_x = node >= graph.rows;
        words_[position] = kernels::Panel::of(node - (of_x ? graph.rows : 0), of_x).word;
        nodes.push_back(node);
      }
      return position;
    };
    for (const i32 index : job) {
      const TileGraph::Edge& edge = graph.edges[index];
      tiles_.push_back({position_of(edge.row), position_of(edge.col), edge.offset});
    }
  }

  void write() {
    for (const Tile& tile : tiles_) {
      if (const Tile* const odd = tile.met ? nullptr : visit(tile.row)) {
        write_pair(odd->row, odd, odd);
      }
    }
  }

 private:
  struct Tile {
    u32 row;
    u32 col;
    u32 offset;
    bool met = false;

    u32 other(u32 panel) const { return row + col - panel; }
  };

  // Returns the tile at this panel that found no partner, if there is one.
  const Tile* visit(u32 panel) {
    visited_ |= 1U << panel;
    const Tile* waiting = nullptr;
    for (Tile& tile : tiles_) {
      if (tile.met || (tile.row != panel && tile.col != panel)) continue;
      tile.met = true;
      const u32 next = tile.other(panel);
      if (const Tile* const odd = (visited_ >> next & 1) == 0 ? visit(next) : nullptr) {
        write_pair(next, odd, &tile);
      } else if (waiting != nullptr) {
        write_pair(panel, std::exchange(waiting, nullptr), &tile);
      } else {
        waiting = &tile;
      }
    }
    return waiting;
  }

  void write_pair(u32 hub, const Tile* first, const Tile* second) {
    if (first->other(hub) > second->other(hub)) std::swap(first, second);
    if (next_ == words_.size()) fail("a job has more pairs than its kernel holds");
    for (const u32 word :
         {kernels::TilePair::word_of(hub, hub == first->col, first->other(hub), second->other(hub)),
          first == second ? 1U : 2U, first->offset, second->offset}) {
      words_[next_++] = word;
    }
  }

  std::span<u32> words_;
  std::size_t next_ = kernels::kWarpSize;
  std::vector<Tile> tiles_;
  u32 visited_ = 0;
};

i64 tiles_in(const GradientProblem& problem, i64 blocks, int side) {
  return blocks * (problem.mask.block().rows / side) * (problem.mask.block().cols / side);
}

i64 jobs_at_once(const GradientProblem& problem, const OuterConfig& c, const OuterCosts& costs) {
  return std::max(1, problem.processors() * costs.occupancy / c.gradient.splits);
}

// The tiles that the cover finds in so many panels, fitted to its results on random masks.
double tiles_within(const GradientProblem& problem, int side, double panels) {
  const double unit = std::sqrt(static_cast<double>(tiles_in(problem, 1, side)));
  const double wholes = panels / unit;
  const double blocks =
      wholes - 1 + std::pow(problem.mask.density(), 0.75) * (wholes - 2) * (wholes - 2) / 4;
  return wholes <= 2 ? panels * panels / 4 : blocks * unit * unit;
}

struct Jobs {
  std::vector<u32> words;
  std::vector<u32> parts;  // of W, one for each job
};

// No job spans two parts, since they have different tokens.
Jobs jobs_of(const GradientProblem& problem, const OuterConfig& c, const JobLimits& limits,
             i64 at_once) {
  const std::vector<Mask> parts = problem.operation.masks();
  Jobs all;
  const i64 share = std::max<i64>(1, at_once / std::ssize(parts));
  i64 blocks = 0;
  for (u32 part = 0; part < parts.size(); ++part) {
    const TileGraph graph(parts[part], c.side, problem.operation.slots().taken().subspan(blocks));
    for (const TileJob& job : cover_tiles(graph, limits, share)) {
      all.words.resize(all.words.size() + c.job_words());
      JobWriter(graph, job, std::span(all.words).last(c.job_words())).write();
      all.parts.push_back(part);
    }
    blocks += parts[part].blocks();
  }
  return all;
}

}  // namespace

OuterConfig outer_config(const GradientProblem& problem, const Config& config) {
  return {.element = problem.options().dtype,
          .gradient = problem.shape(config),
          .side = config.number("side"),
          .panels = config.number("panels"),
          .consumers = config.number("holders"),
          .pairs = config.number("pairs"),
          .tokens = config.number("tokens")};
}

void offer_outer(const GradientProblem& problem, const Config& config, const OuterConfig& c,
                 const OuterCosts& costs, Candidates& found) {
  const int capacity = 2 * c.consumers * c.pairs;
  const auto all =
      static_cast<double>(std::max<i64>(1, tiles_in(problem, problem.mask.blocks(), c.side)));
  const auto at_once = static_cast<double>(jobs_at_once(problem, c, costs));
  const double fullest = std::min(0.97 * capacity, tiles_within(problem, c.side, c.panels));
  const double waves = std::ceil(all / fullest / at_once);
  if (c.panels > 2 * capacity || c.panels * c.panels < 2 * capacity ||
      (c.gradient.splits > 1 && waves > 2))
    return;

  const double pairs = std::ceil(all / waves / at_once / 2);
  double panels = 2;
  while (panels < c.panels && tiles_within(problem, c.side, panels) < all / waves / at_once)
    ++panels;
  const double steps =
      std::ceil(static_cast<double>(ceil_div(problem.run_tokens(), c.tokens)) / c.gradient.splits);
  const double sharing =
      std::min<double>(costs.occupancy, std::ceil(all / pairs / 2 / at_once * costs.occupancy));
  // A cover that only just fills its waves may well need one more.
  const double risk = fullest < 0.95 * capacity
                          ? 0.75 * std::max(0.0, 1.15 * all / fullest / at_once / waves - 1)
                          : 0;
  const double tokens = sharing * waves * steps * c.tokens * (1 + risk);  // that an SM takes
  const double loads = tokens * panels * costs.panel_clocks * costs.panel_share;
  const double pair = costs.pair_clocks * costs.pair_share;
  // A stage ends when the consumer with the most pairs is done.
  const double own_pairs = std::ceil(pairs / c.consumers);
  const double waiting =
      waves * steps *
      rates::overlapped(costs.latency_clocks / (c.stages - 1),
                        costs.step_clocks + c.tokens * own_pairs * pair * costs.lone_slowdown);
  const double serial =
      costs.start_clocks + waves * (0.31 * own_pairs + 0.3 * pairs * sharing) * c.side * c.side;
  const double memory_us = problem.bytes / rates::kMemoryBytesPerUs;
  const double products = tokens / sharing * std::ceil(pairs * sharing / costs.pairs_at_once) *
                          costs.pairs_at_once * pair;
  const double busy = rates::overlapped_at(3, loads, products, waiting);
  found.push_back(
      {.config = config,
       .estimate_us =
           rates::estimate_us({serial, busy}, memory_us) + sum_us(problem, c.gradient.splits),
       .universal = c.vector == 1,
       .limits = {.memory_us = memory_us,
                  .l2_us = loads / rates::kClocksPerUs,
                  .arithmetic_us = products / rates::kClocksPerUs,
                  .latency_us = (serial + waiting) / rates::kClocksPerUs,
                  .l2_bytes = waves * at_once * panels * static_cast<double>(problem.run_tokens()) *
                              kernels::bytes_of(c.element) * c.side}});
}

KernelBuilder::Geometry add_jobs(KernelBuilder& kernel, const GradientProblem& problem,
                                 const OuterConfig& c, const OuterCosts& costs) {
  const JobLimits limits{c.panels, c.consumers * c.pairs, costs.panel_clocks, costs.pair_clocks};
  const i64 at_once = jobs_at_once(problem, c, costs);
  Jobs jobs = jobs_of(problem, c, limits, at_once);
  const i64 capacity =
      problem.experts() > 0
          ? std::ssize(jobs.parts)
          : max_jobs(tiles_in(problem, problem.operation.capacity(), c.side), limits, at_once);

  start_gradient(kernel, "OuterConfig", problem, c.gradient, std::ssize(jobs.parts));
  MASKFORGE_FIELDS(kernel, c.side, c.panels, c.consumers, c.pairs, c.tokens, c.stages, c.vector);
  kernel.table("jobs", padded(std::move(jobs.words), capacity * c.job_words()));
  if (problem.experts() > 0) kernel.table("job_experts", std::move(jobs.parts));
  kernel.next_struct();
  for (const auto& [buffer, stride] : {std::pair{WeightGradient::kX, WeightGradient::kXStride},
                                       {WeightGradient::kDy, WeightGradient::kDyStride}}) {
    const int bytes = c.vector * kernels::bytes_of(c.element);
    if (c.vector > 1) kernel.require({.of_buffer = true, .slot = buffer, .multiple = bytes});
    kernel.require({.of_buffer = false, .slot = stride, .multiple = c.vector});
  }
  return {.grid = {Quantity::constant(problem.processors() * costs.occupancy)},
          .shared_bytes = c.shared_bytes(),
          .ctas_per_sm = costs.occupancy};
}

}  // namespace maskforge
