// Hopper's family for small blocks; see templates/linear/gather.cuh.

#include <algorithm>
#include <bit>
#include <numeric>
#include <set>

#include "generator/cuda/estimate.h"
#include "generator/cuda/linear/split_k/space.h"
#include "generator/cuda/tensor_maps.h"
#include "templates/linear/gather_config.cuh"

namespace maskforge {
namespace {

using kernels::GatherConfig;
using kernels::GatherRun;

// The registers that a consumer needs besides its accumulators and a block.
constexpr int kWorkingRegisters = 28;
// The list has a run for each row in every step. Past this size it costs more than the blocks.
constexpr i64 kMaxRunsPerBlock = 16;

// Neighbouring block rows, as near to equal in number as can be.
struct RowGroups {
  const Mask& mask;
  i64 count;

  Range rows(i64 group) const {
    return {mask.grid().rows * group / count, mask.grid().rows * (group + 1) / count};
  }
  // Without its work.
  WorkRow outputs(i64 group) const {
    const i64 first = rows(group).begin * mask.block().rows;
    return {0, 0, first, std::min(rows(group).end * mask.block().rows, mask.shape().rows) - first};
  }
};

struct GatherSteps {
  std::vector<WorkRow> rows;  // one for each group
  std::vector<u32> list;      // of kernels::GatherRun
};

struct Block {
  i32 col;
  i32 run;
  u32 index;
};

class StepWriter {
 public:
  StepWriter(const GatherConfig& config, std::vector<u32>& list) : c_(config), list_(list) {}

  // The blocks of one column.
  void add(std::span<const Block> blocks) {
    const u32 panel = blocks.front().col / c_.blocks_per_panel();
    if (!fits(panel, std::ssize(blocks))) flush();
    if (runs_.empty()) runs_.assign(c_.runs(), {.panel = GatherRun::kNoPanel});
    if (is_new(panel)) runs_[panels_++].panel = panel;
    for (const Block& block : blocks) {
      GatherRun& run = runs_[block.run];
      if (run.bits == 0) run.first_block = block.index;
      run.bits |= GatherRun::bit_at((panels_ - 1) * c_.blocks_per_panel() +
                                    block.col % c_.blocks_per_panel());
    }
    blocks_ += std::ssize(blocks);
  }

  void flush() {
    u32 offset = panels_ * c_.panel_bytes();
    for (const GatherRun& run : runs_) {
      list_.insert(list_.end(), {run.bits, run.first_block, offset, run.panel});
      offset += std::popcount(run.bits) * c_.block_bytes();
    }
    runs_.clear();
    panels_ = 0;
    blocks_ = 0;
  }

 private:
  bool is_new(u32 panel) const { return panels_ == 0 || runs_[panels_ - 1].panel != panel; }

  bool fits(u32 panel, i64 blocks) const {
    const i64 panels = panels_ + (is_new(panel) ? 1 : 0);
    return panels <= c_.max_panels() &&
           panels * c_.panel_bytes() + (blocks_ + blocks) * c_.block_bytes() <= c_.stage_bytes();
  }

  const GatherConfig& c_;
  std::vector<u32>& list_;
  std::vector<GatherRun> runs_;
  int panels_ = 0;
  i64 blocks_ = 0;
};

// Each step takes as many columns as fit a stage, and leaves out the panels that no row touches.
GatherSteps write_steps(const RowGroups& groups, const GatherConfig& config) {
  GatherSteps steps;
  const auto written = [&] { return std::ssize(steps.list) / 4 / config.runs(); };
  StepWriter writer(config, steps.list);
  for (i64 group = 0; group < groups.count; ++group) {
    const Range rows = groups.rows(group);
    std::vector<Block> blocks;
    for (i64 row = rows.begin; row < rows.end; ++row) {
      auto index = static_cast<u32>(groups.mask.row_start()[row]);
      for (const i32 col : groups.mask.columns(row)) {
        blocks.push_back({col, static_cast<i32>(row - rows.begin), index++});
      }
    }
    std::ranges::sort(blocks, {}, &Block::col);

    WorkRow& work = steps.rows.emplace_back(groups.outputs(group));
    work.first = written();
    for (auto first = blocks.begin(); first != blocks.end();) {
      const auto end = std::ranges::upper_bound(first, blocks.end(), first->col, {}, &Block::col);
      writer.add({first, end});
      first = end;
    }
    writer.flush();
    work.count = written() - work.first;
  }
  return steps;
}

GatherConfig kernel_config(const LinearProblem& problem, const Config& config) {
  GatherConfig c{split_k_config(problem, config, 0)};
  // Its CTAs read much the same X, so most neighbours should have the same tokens.
  c.group_m = std::min(c.group_m, 2);
  c.warpgroups = config.number("warpgroups");
  c.stages = config.number("stages");
  c.tile_rows = config.number("strips") * c.warps() * c.block_rows;
  return c;
}

bool is_valid(const LinearProblem& problem, const GatherConfig& c) {
  const int min_tokens = c.block_cols == 8 ? 32 : 16;
  return c.tokens >= min_tokens && c.tokens <= std::max<i64>(min_tokens, problem.batch) &&
         c.runs() <= kernels::kGatherProducers &&
         (c.strips() - 1) * c.warps() < problem.mask.grid().rows &&
         c.tokens * c.strips() * c.block_rows / 32 + kWorkingRegisters + c.block_bytes() / 128 <=
             c.consumer_registers() &&
         c.panel_bytes() + c.runs() * c.block_bytes() <= c.stage_bytes() &&
         c.staging().bytes() <= c.runs_offset();
}

// With the knob `fill`, there are as many groups as fill the last wave when each is split so many
// ways.
RowGroups groups_of(const LinearProblem& problem, const GatherConfig& c, const Config& config) {
  const i64 rows = problem.mask.grid().rows;
  const i64 needed = ceil_div(rows, c.runs());
  const i64 copies = ceil_div(problem.batch, c.tokens) * config.number("fill");
  if (copies == 0) return {problem.mask, needed};
  return {problem.mask,
          std::min(rows, round_up(needed * copies, problem.target.processors) / copies)};
}

// What each group touches, without cutting it into steps.
struct Extent {
  i64 panels = 0;
  i64 blocks = 0;
  i64 busiest = 0;  // blocks of one warp
};

std::vector<Extent> extents_of(const RowGroups& groups, const GatherConfig& c) {
  std::vector<Extent> extents(groups.count);
  std::vector<i64> last_user(ceil_div(groups.mask.grid().cols, c.blocks_per_panel()), -1);
  for (i64 group = 0; group < groups.count; ++group) {
    const Range rows = groups.rows(group);
    std::vector<i64> own(c.warps());
    for (i64 row = rows.begin; row < rows.end; ++row) {
      const std::span<const i32> columns = groups.mask.columns(row);
      own[(row - rows.begin) % c.warps()] += std::ssize(columns);
      for (const i32 col : columns)
        extents[group].panels +=
            std::exchange(last_user[col / c.blocks_per_panel()], group) != group;
    }
    extents[group].blocks = std::reduce(own.begin(), own.end());
    extents[group].busiest = std::ranges::max(own);
  }
  return extents;
}

// A step ends when the warp with the most blocks is done.
double wait_clocks(const GatherConfig& c, i64 busiest, i64 steps) {
  const double blocks = static_cast<double>(busiest) / static_cast<double>(std::max<i64>(1, steps));
  return rates::overlapped(850.0 / (c.stages - 1),
                           180 + blocks * (70 + c.block_bytes() * (0.0015 * c.tokens + 0.034)));
}

SplitKCosts costs_of(const LinearProblem& problem, const GatherConfig& c, const Extent& all,
                     i64 steps) {
  const double share = 1 / std::max<double>(1, static_cast<double>(steps));
  const double panels = share * static_cast<double>(all.panels);
  const double blocks = share * static_cast<double>(all.blocks);
  const double tokens = std::min<double>(c.tokens, static_cast<double>(problem.batch));
  const double w_bytes = blocks * c.block_bytes();
  const double shared_bytes =
      panels * c.panel_bytes() + 2 * w_bytes + blocks * c.tokens * c.block_cols * 2;
  const double arithmetic = w_bytes * c.tokens / rates::kMmaFlop;
  return {.x_bytes = panels * tokens * kernels::kGatherPanelCols * 2,
          .w_bytes = w_bytes,
          .shared_bytes = shared_bytes,
          .arithmetic_clocks = arithmetic,
          .busy_clocks =
              rates::overlapped(0.41 * shared_bytes / rates::kSharedBytes, 0.89 * arithmetic),
          .wait_clocks = wait_clocks(c, all.busiest, steps),
          .start_clocks = 2700 + 190 * c.warpgroups + 270 * c.strips() + 0.0095 * c.stage_bytes() +
                          (c.cluster > 1 ? 1300 : 0),
          .overlap = 1.5,
          .late_share = 1.39};  // its work items are sorted by steps, not by their busiest warp
}

void offer_config(const LinearProblem& problem, const Config& config, const GatherConfig& c,
                  const RowGroups& groups, std::span<const Extent> extents, Candidates& found) {
  std::vector<WorkRow> rows;
  Extent all;
  i64 steps = 0;
  for (const auto& [panels, blocks, busiest] : extents) {
    WorkRow& row = rows.emplace_back(groups.outputs(std::ssize(rows)));
    const i64 bytes = panels * c.panel_bytes() + blocks * c.block_bytes();
    row.count = std::max(ceil_div(panels, c.max_panels()),
                         ceil_div(bytes, c.stage_bytes() - c.panel_bytes() / 4));
    all = {all.panels + panels, all.blocks + blocks, all.busiest + busiest};
    steps += row.count;
  }
  if (steps * c.runs() > kMaxRunsPerBlock * all.blocks + 100'000) return;
  SplitKCosts costs = costs_of(problem, c, all, steps);
  costs.longest_wait_clocks =
      wait_clocks(c, std::ranges::max(extents, {}, &Extent::busiest).busiest,
                  std::ranges::max(rows, {}, &WorkRow::count).count);
  Splitter splitter(rows);
  offer_split_k(problem, config, c, costs, splitter, found);
}

class GatherFamily final : public LinearFamily {
  std::string name() const override { return "gather"; }
  Traits traits() const override { return {.needs = {Feature::wgmma}, .row_order = true}; }

  void offer(const LinearProblem& problem, SearchSpace space, Candidates& found) const override {
    const Shape block = problem.mask.block();
    if (!suits_tma(problem) || !problem.has_blocks_of(8) || 32 % block.rows != 0 ||
        32 % block.cols != 0) {
      return;
    }
    space.vary("tokens", {16, 32, 64, 96, 128, 192}).vary("warpgroups", {1, 2, 3, 4});
    space.vary("strips", {1, 2, 3, 4, 6, 8}).vary("stages", {2, 3, 4, 6});
    space.vary("cluster", cluster_sizes(problem));
    std::map<std::pair<i64, int>, std::vector<Extent>> extents;  // by the groups and the warps
    for (Config config : space.configs()) {
      const GatherConfig c = kernel_config(problem, config);
      if (!is_valid(problem, c)) continue;
      std::set<i64> counts;
      for (const int fill : {1, 0, 2}) {
        const RowGroups groups = groups_of(problem, c, config.set("fill", fill));
        if (!counts.insert(groups.count).second) continue;
        std::vector<Extent>& own = extents[{groups.count, c.warps()}];
        if (own.empty()) own = extents_of(groups, c);
        offer_config(problem, config, c, groups, own, found);
      }
    }
  }

  Plan build(const LinearProblem& problem, const Config& config, Binding binding) const override {
    const GatherConfig c = kernel_config(problem, config);
    GatherSteps steps = write_steps(groups_of(problem, c, config), c);
    KernelBuilder kernel = start_split_k(config, binding, "GatherConfig", c);
    MASKFORGE_FIELDS(kernel, c.warpgroups, c.stages);
    KernelBuilder::Geometry geometry =
        add_items(kernel, problem, config, c, Splitter(steps.rows),
                  {std::move(steps.list), 1, 4 * c.runs(), 4 * c.runs()});
    kernel.next_struct();
    add_x_maps(kernel, problem, {c.tokens, kernels::kGatherPanelCols});
    geometry.threads = c.threads();
    geometry.shared_bytes = kernels::kHopperSharedBytes;
    return std::move(kernel).finish(geometry);
  }
};

}  // namespace

const Family& gather_family() { return instance_of<GatherFamily>(); }

}  // namespace maskforge
