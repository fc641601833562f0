#include "generator/cuda/fine/schedule.h"

#include "generator/cuda/estimate.h"
#include "problem/weights/fine.h"

namespace maskforge {
namespace {

using kernels::kTileSide;

static_assert(kTileSide == kFineSide && kernels::kPlacesOffset == TwoOfFourTile::kPlaces &&
              kernels::kTwoOfFourBytes == TwoOfFourTile::kBytes &&
              kernels::kStartsOffset == BitmapTile::kStarts &&
              kernels::kValuesOffset == BitmapTile::kValues &&
              kernels::kTileUnit == BitmapTile::kUnit);

// To unpack a bitmap's tile: of an SM's schedulers, and of its shared memory.
constexpr double kUnpackIssueClocks = 240;
constexpr double kUnpackSharedClocks = 154;

}  // namespace

FineSchedule::FineSchedule(const LinearProblem& problem, int side_slabs)
    : problem_(problem),
      side_slabs_(side_slabs),
      tile_bytes_(static_cast<double>(fine_bytes(problem.operation, problem.layout)) /
                  static_cast<double>(std::max<i64>(1, problem.mask.blocks()))),
      splitter_(list_steps()) {}

std::vector<WorkRow> FineSchedule::list_steps() {
  const Mask& mask = problem_.mask;
  const i64 part_rows = problem_.part_block_rows();
  const int slabs = side_slabs_ * problem_.sides();
  std::vector<WorkRow> rows;
  for (i64 first = 0; first < part_rows; first += side_slabs_) {
    std::map<i32, std::vector<u32>> tiles;  // by their panel
    for (int slab = 0; slab < slabs; ++slab) {
      if (first + slab % side_slabs_ >= part_rows) continue;
      const i64 row = slab / side_slabs_ * part_rows + first + slab % side_slabs_;
      i64 tile = mask.row_start()[row];
      for (const i32 panel : mask.columns(row))
        tiles.try_emplace(panel, slabs, kernels::kNoTile).first->second[slab] = tile++;
    }
    const i64 output = first * kTileSide;
    rows.push_back({std::ssize(steps_) / (1 + slabs), std::ssize(tiles), output,
                    std::min(i64{side_slabs_} * kTileSide, problem_.shape().rows - output)});
    for (const auto& [panel, own] : tiles) {
      steps_.push_back(panel);
      steps_.insert(steps_.end(), own.begin(), own.end());
    }
  }
  return rows;
}

FineConfig FineSchedule::kernel_config(const Config& config) const {
  FineConfig c{split_k_config(problem_, config, side_slabs_ * kTileSide)};
  c.bitmap = problem_.layout == Layout::bitmap;
  c.slabs = side_slabs_ * problem_.sides();
  c.x_sharers = 1;
  c.gaps = std::ssize(steps_) / c.step_words() * c.slabs > problem_.mask.blocks();
  c.slices = config.number("slices");
  c.stages = config.number("stages");
  return c;
}

Splitter::Rule FineSchedule::rule_of(const FineConfig& c, int occupancy) const {
  const i64 sms = rates::reached_processors(problem_.target.processors, c.cluster);
  return {c.cluster,
          std::max<i64>(1, sms * std::min(occupancy, 2) / ceil_div(problem_.batch, c.tokens))};
}

void FineSchedule::offer(const Config& config, const FineConfig& c, const FineCosts& costs,
                         Candidates& found) {
  using rates::kClocksPerUs;
  using rates::overlapped;
  const Splitter::Summary& items = splitter_.summary(rule_of(c, costs.occupancy));
  if (2 * items.max_parts <= c.cluster || (c.stages > 2 && c.all_stages() > 2 * items.longest))
    return;
  const auto tokens = static_cast<double>(std::min<i64>(c.tokens, problem_.batch));
  const auto steps = static_cast<double>(std::max<i64>(1, items.units));
  const double tiles =
      static_cast<double>(problem_.mask.blocks()) / steps / c.x_sharers;  // of a CTA's step
  const double x_bytes = tokens * kernels::kPanelRowBytes;
  const double w_bytes = tiles * tile_bytes_;
  const double shared =
      (x_bytes + tiles * (tile_bytes_ + costs.shared_bytes)) / rates::kSharedBytes +
      tiles * (c.bitmap ? kUnpackSharedClocks : tile_bytes_ / rates::kSharedBytes);
  const double arithmetic = tiles * costs.arithmetic_clocks;
  const double issue = c.bitmap ? tiles * kUnpackIssueClocks : 0;
  const double busy = rates::overlapped_at(3, 0.66 * shared, arithmetic, issue);

  const auto sms = static_cast<double>(
      costs.persistent ? problem_.processors()
                       : rates::reached_processors(problem_.target.processors, c.cluster));
  const auto token_tiles =
      static_cast<double>(round_up(ceil_div(problem_.batch, c.tokens), costs.w_sharers));
  const auto work_items = static_cast<double>(std::max<i64>(1, items.ctas));
  const double ctas = std::ceil(token_tiles * work_items * c.x_sharers / sms);  // of the busiest SM
  const double together = std::min<double>(ctas, costs.occupancy);
  const double waiting = overlapped(costs.step_clocks, 790.0 / (c.stages - 1)) / c.slices;
  // In steps. Long and short work items are not dealt evenly.
  const auto longest = static_cast<double>(items.longest);
  const double length = std::max(steps / work_items * ctas, longest) +
                        (ctas > 1 ? 1.6 * (longest - steps / work_items) : 0);
  const double outputs = tokens * c.tile_rows / c.x_sharers;
  const double end = costs.persistent
                         ? 0.044 * outputs
                         : 0.07 * outputs * c.staging().slices +
                               (c.cluster > 1 ? 830 + 92 * c.cluster + 0.31 * outputs : 0);
  // The first tile of a long ring queues behind the others.
  const double start =
      costs.start_clocks + 0.0064 * c.all_stages() * w_bytes + (costs.persistent ? 3100 : 0);
  const double clocks = length * rates::overlapped_at(2.5, busy, waiting / together) +
                        (ctas / together - 1) * (end + (costs.persistent ? 0 : 0.86 * start));
  const double x_read = steps * token_tiles * x_bytes;
  const double w_read = steps * token_tiles * c.x_sharers * w_bytes / costs.w_sharers;
  const double l2 = rates::l2_clocks(problem_.target, costs.x_weight * x_read, w_read, c.group_m);
  const double serial = start + end + rates::addends_wait_clocks(c.epilogue);
  const double step_us = length / kClocksPerUs;
  found.push_back({.config = config,
                   .estimate_us = rates::estimate_us({serial, clocks, l2}, problem_.memory_us),
                   .universal = c.x_vector == 1 && c.y_vector == 1,
                   .limits = {.memory_us = problem_.memory_us,
                              .l2_us = l2 / kClocksPerUs,
                              .shared_us = step_us * shared,
                              .arithmetic_us = step_us * std::max(arithmetic, issue),
                              .latency_us = rates::kLaunchUs + step_us * waiting / together,
                              .l2_bytes = x_read + w_read}});
}

FineSchedule::Launch FineSchedule::start_base(const Config& config, Binding binding,
                                              std::string type, const FineConfig& c,
                                              int occupancy) const {
  KernelBuilder kernel = start_split_k(config, binding, std::move(type), c);
  MASKFORGE_FIELDS(kernel, c.bitmap, c.gaps, c.slabs, c.x_sharers, c.slices, c.stages);
  const std::vector<u32> words = splitter_.table(rule_of(c, occupancy), c.tile_rows);
  const i64 items = std::ssize(words) / i64{sizeof(kernels::WorkItem) / sizeof(u32)};
  add_linear_operands(kernel, problem_);
  kernel.table("items", words);
  kernel.table("list", steps_);
  require_alignment(kernel, problem_, c.x_vector, c.y_vector);
  return {std::move(kernel),
          {.grid = token_grid(items * c.group_m, i64{c.tokens} * c.group_m),
           .ctas_per_sm = std::min(occupancy, 2),
           .cluster = c.cluster},
          items};
}

}  // namespace maskforge
