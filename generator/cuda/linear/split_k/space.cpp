#include "generator/cuda/linear/split_k/space.h"

#include <bit>
#include <numeric>

#include "generator/cuda/estimate.h"
#include "generator/cuda/tiling.h"

namespace maskforge {
namespace {

// A CTA writes so many outputs of empty rows sooner than another finishes any product. It takes
// more where that still leaves some for every SM.
i64 empty_item_outputs(const LinearProblem& problem, const SplitKConfig& c, i64 empty_outputs) {
  const i64 elements =
      std::clamp<i64>(empty_outputs * problem.batch / problem.target.processors, 4096, 32768);
  return std::max<i64>(round_up(elements / c.tokens, 16), c.tile_rows);
}

Splitter::Rule rule_of(const LinearProblem& problem, const SplitKConfig& c, int ctas_per_sm) {
  const i64 token_tiles = ceil_div(problem.batch, c.tokens);
  const i64 sms = rates::reached_processors(problem.target.processors, c.cluster);
  return {c.cluster, std::max<i64>(1, sms * ctas_per_sm / token_tiles)};
}

// Neighbouring CTAs get neighbouring SMs, and those read the same bytes much faster than distant
// ones do. Neighbouring clusters lie far apart.
int group_m(const LinearProblem& problem, const SplitKConfig& c) {
  if (c.cluster > 1 || c.experts > 0) return 1;
  const auto tiles = std::bit_floor<u64>(ceil_div(problem.batch, c.tokens));
  const bool x_outweighs_w = problem.batch >= 2 * problem.shape().rows;
  return static_cast<int>(std::min<u64>(tiles, x_outweighs_w ? 2 : 8));
}

// The units of the SM with the most. CTAs that start together are dealt in turn, so the first SM
// gets the longest of each deal. Later ones go where there is room, which evens that out.
double busiest_load(const Splitter::Summary& items, double items_per_deal, double waves) {
  constexpr int kMaxDeals = 16;
  const double mean = static_cast<double>(items.units) / items_per_deal;
  const double deals = static_cast<double>(items.lengths.size()) / items_per_deal;
  double least = std::max(mean, static_cast<double>(items.longest));
  if (deals > kMaxDeals) return least;
  double dealt = 0;
  for (int deal = 0; deal < deals - 1e-9; ++deal) {
    const auto length = static_cast<double>(items.lengths[static_cast<i64>(deal * items_per_deal)]);
    least = std::max(least, (deal + 1) * length);
    dealt += length;
  }
  return least + std::max(0.0, dealt - least) / std::max(1.0, waves);
}

void estimate(const LinearProblem& problem, const SplitKConfig& c, const SplitKCosts& costs,
              const Splitter::Summary& items, Candidate& candidate) {
  using rates::kClocksPerUs;
  const double token_tiles = problem.run_tiles(c.tokens);
  const auto sms =
      static_cast<double>(rates::reached_processors(problem.target.processors, c.cluster));
  const double units = token_tiles * static_cast<double>(items.units);
  const double ctas = std::max(1.0, token_tiles * static_cast<double>(items.ctas));
  const double waves = ctas / sms / costs.likely_occupancy;
  const auto empty_outputs = static_cast<double>(items.empty_outputs);
  const double empty_ctas =
      token_tiles * empty_outputs /
      static_cast<double>(empty_item_outputs(problem, c, items.empty_outputs));
  const double outputs =
      static_cast<double>(std::min<i64>(c.tokens, problem.run_tokens()) * c.tile_rows);

  constexpr rates::EpilogueCosts kEpilogue{.activation = 0.33, .bias = 0.013, .residual = 0.08};
  constexpr rates::EpilogueCosts kOfEmptyRows{.activation = 1.4, .residual = 0.26};
  const double end = outputs * (0.065 * costs.slices + (c.cluster > 1 ? 0.067 : 0) +
                                (c.y_vector < 4 ? 0.2 : 0) + kEpilogue.of(c.epilogue) / c.cluster);
  const double each_empty =
      0.17 + (rates::has_addends(c.epilogue) ? kOfEmptyRows.of(c.epilogue) : 0);
  const double busy = busiest_load(items, sms / token_tiles, waves) * costs.busy_clocks +
                      std::ceil(ctas / sms) * end +
                      each_empty * empty_outputs * static_cast<double>(problem.run_tokens()) / sms;

  // A last iteration that is part full waits for much of the rest.
  const double iterations = static_cast<double>(items.longest) / costs.per_iteration;
  const double idle =
      0.56 * (std::ceil(iterations) - iterations) * costs.per_iteration * costs.wait_clocks;
  const double ends = costs.start_clocks + idle + end + rates::addends_wait_clocks(c.epilogue) +
                      (c.cluster > 1 ? 470 + 92 * c.cluster : 0);
  const double mean = units / ctas * rates::overlapped(costs.wait_clocks, costs.busy_clocks);
  const double longest =
      static_cast<double>(items.longest) *
      rates::overlapped(std::max(costs.wait_clocks, costs.longest_wait_clocks), costs.busy_clocks);
  const double turns = rates::in_waves(waves, 0.68);
  const double waiting = std::max(longest, turns * mean + (turns - 1) * 0.89 * ends +
                                               6200 * empty_ctas / sms / costs.likely_occupancy);
  // The last tokens' longest work item starts late.
  const double late =
      waves > 1 && token_tiles > c.group_m ? costs.late_share * (longest - mean) : 0;
  candidate.estimate_us =
      rates::estimate_us({.serial = ends + late + 230 * ctas / sms,
                          .busy = rates::overlapped_at(costs.overlap, busy, waiting),
                          .l2 = rates::l2_clocks(problem.target, units * costs.x_bytes,
                                                 units * costs.w_bytes, c.group_m)},
                         problem.memory_us);
  const double per_unit_us = units / sms / kClocksPerUs;
  const double l2_bytes = costs.x_bytes + costs.w_bytes;
  candidate.limits = {.memory_us = problem.memory_us,
                      .l2_us = per_unit_us * l2_bytes / rates::kL2Bytes,
                      .shared_us = per_unit_us * costs.shared_bytes / rates::kSharedBytes,
                      .arithmetic_us = per_unit_us * costs.arithmetic_clocks,
                      .latency_us = (ends + longest) / kClocksPerUs,
                      .l2_bytes = units * l2_bytes};
}

// The tile rows of the parts of W.
class TileRows {
 public:
  TileRows(const LinearProblem& problem, Shape tile)
      : problem_(problem), tiling_(problem.mask, tile) {}

  WorkRow row(int run, int side, i64 output) const {
    const Mask& mask = problem_.mask;
    const Shape tile = tiling_.tile();
    const i64 part = run * problem_.sides() + side;
    const i64 stacked = part * problem_.part_block_rows() * mask.block().rows + output;
    return {mask.row_start()[stacked / mask.block().rows] * (mask.block().cols / tile.cols),
            tiling_.length(stacked / tile.rows), output,
            std::min(tile.rows, problem_.shape().rows - output)};
  }

  // Each run's outputs follow those of the one before.
  Splitter splitter(int first_run, int runs) const {
    const i64 outputs = problem_.shape().rows;
    std::vector<WorkRow> rows;
    for (int run = 0; run < runs; ++run) {
      for (i64 output = 0; output < outputs; output += tiling_.tile().rows) {
        rows.push_back(row(first_run + run, 0, output));
        if (problem_.options().gated) rows.back().count += row(first_run + run, 1, output).count;
        rows.back().first_output += run * outputs;
      }
    }
    return Splitter(rows);
  }

 private:
  const LinearProblem& problem_;
  Tiling tiling_;
};

constexpr i64 kItemWords = 4;

void pad_items(std::vector<u32>& words, i64 items) {
  while (std::ssize(words) < items * kItemWords)
    words.insert(words.end(), {0, 0, 0, kernels::WorkItem::word_of(0, 0, 1)});
}

// Neighbouring SMs share a path to L2, so among each `window` work items, long and short ones
// alternate.
std::vector<u32> interleaved(std::span<const u32> words, i64 window) {
  const i64 items = std::ssize(words) / kItemWords;
  std::vector<u32> mixed;
  for (i64 first = 0; first < items; first += window) {
    const i64 count = std::min(window, items - first);
    for (i64 i = 0; i < count; ++i) {
      const i64 item = first + (i % 2 == 0 ? i / 2 : count - 1 - i / 2);
      const auto own = words.subspan(item * kItemWords, kItemWords);
      mixed.insert(mixed.end(), own.begin(), own.end());
    }
  }
  return mixed;
}

std::vector<u32> item_table(const LinearProblem& problem, const Config& config,
                            const SplitKConfig& c, const Splitter& splitter) {
  std::vector<u32> words = splitter.table(rule_of(problem, c, config.number("ctas_per_sm")),
                                          empty_item_outputs(problem, c, splitter.empty_outputs()));
  if (c.group_m > 1) words = interleaved(words, problem.target.processors);
  if (problem.is_live()) pad_items(words, ceil_div(problem.shape().rows, c.tile_rows));
  return words;
}

// The parts of each row, if a cluster can take a head.
int parts_in_head(const SplitKConfig& c) {
  const int head = c.rope.head_size;
  return c.cluster > 1 && c.tile_rows <= head ? c.cluster * c.tile_rows / head : 0;
}

std::vector<u32> head_items(const LinearProblem& problem, const SplitKConfig& c,
                            const TileRows& rows) {
  const int parts = parts_in_head(c);
  const int tiles = c.cluster / parts;
  std::vector<u32> words;
  for (i64 head = 0; head < problem.shape().rows; head += c.rope.head_size) {
    for (int rank = 0; rank < c.cluster; ++rank) {
      const WorkRow row = rows.row(0, 0, head + i64{rank % tiles} * c.tile_rows);
      const i64 begin = row.count * (rank / tiles) / parts;
      const i64 end = row.count * (rank / tiles + 1) / parts;
      words.insert(words.end(), {static_cast<u32>(row.first + begin), static_cast<u32>(end - begin),
                                 static_cast<u32>(row.first_output),
                                 kernels::WorkItem::word_of(c.tile_rows, rank, c.cluster)});
    }
  }
  return words;
}

// Makes two of each of a gated layer's work items, as kernels::find_task() expects.
std::vector<u32> with_both_sides(const std::vector<u32>& words, const TileRows& rows, int run) {
  std::vector<u32> both;
  for (std::size_t i = 0; i < words.size(); i += kItemWords) {
    const kernels::WorkItem item{words[i], words[i + 1], words[i + 2], words[i + 3]};
    for (int side = 0; side < 2; ++side) {
      const WorkRow row = item.count > 0 ? rows.row(run, side, item.first_output) : WorkRow{};
      both.insert(both.end(), {static_cast<u32>(row.first), static_cast<u32>(row.count),
                               item.first_output, item.word});
    }
  }
  return both;
}

std::vector<u32> heads_of(std::span<const u32> items, const UnitList& list) {
  const i64 count = std::ssize(items) / kItemWords;
  std::vector<u32> heads(count * list.head_words);
  for (i64 i = 0; i < count; ++i) {
    const auto rest =
        std::span(list.table).subspan(items[kItemWords * i] / list.units * list.words);
    std::ranges::copy(rest.first(std::min(list.head_words, std::ssize(rest))),
                      heads.begin() + i * list.head_words);
  }
  return heads;
}

KernelBuilder::Geometry add_tables(KernelBuilder& kernel, const LinearProblem& problem,
                                   const SplitKConfig& c, const std::vector<u32>& items,
                                   const UnitList& list) {
  const i64 count = std::ssize(items) / kItemWords;
  add_linear_operands(kernel, problem);
  kernel.table("items", items);
  kernel.table("list", list.table);
  if (list.head_words > 0) kernel.table("heads", heads_of(items, list));
  require_alignment(kernel, problem, c.x_vector, c.y_vector);
  return {.grid = token_grid(count / problem.options().parts() * c.group_m,
                             i64{c.tokens} * c.group_m, problem.runs()),
          .cluster = c.cluster};
}

}  // namespace

SplitKConfig split_k_config(const LinearProblem& problem, const Config& config, int tile_rows) {
  SplitKConfig c{problem.kernel, tile_rows, config.number("tokens"), config.number("cluster")};
  c.group_m = group_m(problem, c);
  c.x_vector = 16 / problem.x_bytes();
  c.y_vector = problem.vector_size(std::gcd(problem.shape().rows, c.epilogue.order_rows));
  return c;
}

Splitter splitter_of_tiles(const LinearProblem& problem, Shape tile) {
  return TileRows(problem, tile).splitter(0, problem.runs());
}

std::vector<int> cluster_sizes(const LinearProblem& problem) {
  // A live grid has a CTA for each row, whatever the mask. A gate needs whole accumulators, and
  // experts have CTAs enough.
  const LinearParameters& options = problem.options();
  if (!problem.target.has(Feature::clusters) || problem.is_live() || options.gated ||
      options.experts > 0)
    return {1};
  return {1, 2, 4, kernels::kMaxCluster};
}

void offer_split_k(const LinearProblem& problem, const Config& config, const SplitKConfig& c,
                   const SplitKCosts& costs, Splitter& splitter, Candidates& found) {
  if (c.rope.exists()) {
    if (parts_in_head(c) == 0) return;
    const Splitter::Summary& whole = splitter.summary({});
    found.push_back({.config = config});
    return estimate(problem, c, costs,
                    {.units = whole.units,
                     .ctas = i64{c.rope.all_heads()} * c.cluster,
                     .longest = ceil_div(whole.longest, parts_in_head(c))},
                    found.back());
  }
  const bool universal = c.x_vector == 1 && c.y_vector == 1;
  i64 ctas = -1;
  for (int per_sm = 1; per_sm <= (c.cluster > 1 ? std::min(4, costs.occupancy) : 1); per_sm *= 2) {
    const Splitter::Summary& items = splitter.summary(rule_of(problem, c, per_sm));
    // A smaller cluster, or the last count, splits alike.
    if (2 * items.max_parts <= c.cluster || std::exchange(ctas, items.ctas) == items.ctas) continue;
    found.push_back({.config = Config(config).set("ctas_per_sm", per_sm), .universal = universal});
    estimate(problem, c, costs, items, found.back());
  }
}

KernelBuilder start_split_k(const Config& config, Binding binding, std::string type,
                            const SplitKConfig& c) {
  KernelBuilder kernel(config, binding);
  start_config(kernel, std::move(type), c);
  MASKFORGE_FIELDS(kernel, c.tile_rows, c.tokens, c.cluster, c.group_m, c.x_vector, c.y_vector);
  return kernel;
}

KernelBuilder::Geometry add_items(KernelBuilder& kernel, const LinearProblem& problem,
                                  const Config& config, const SplitKConfig& c,
                                  const Splitter& splitter, const UnitList& list) {
  return add_tables(kernel, problem, c, item_table(problem, config, c, splitter), list);
}

KernelBuilder::Geometry add_tile_items(KernelBuilder& kernel, const LinearProblem& problem,
                                       const Config& config, const SplitKConfig& c, i64 tile_cols,
                                       i64 head_words) {
  const TileRows rows(problem, {c.tile_rows, tile_cols});
  std::vector<std::vector<u32>> tables;
  i64 longest = 0;
  for (int run = 0; run < problem.runs(); ++run) {
    tables.push_back(c.rope.exists() ? head_items(problem, c, rows)
                                     : item_table(problem, config, c, rows.splitter(run, 1)));
    if (problem.options().gated) tables.back() = with_both_sides(tables.back(), rows, run);
    longest = std::max(longest, std::ssize(tables.back()) / kItemWords);
  }
  std::vector<u32> items;
  for (std::vector<u32>& table : tables) {
    pad_items(table, longest);
    items.insert(items.end(), table.begin(), table.end());
  }
  const auto list_of = [&](std::span<const i32> words) {
    return UnitList{.table = block_table(problem, words),
                    .units = problem.mask.block().cols / tile_cols,
                    .head_words = head_words};
  };
  const KernelBuilder::Geometry geometry =
      add_tables(kernel, problem, c, items, list_of(problem.mask.columns()));
  add_slots(kernel, problem);
  if (problem.has_slots() && head_words > 0)
    kernel.table("slot_heads", heads_of(items, list_of(problem.slots())));
  return geometry;
}

}  // namespace maskforge
