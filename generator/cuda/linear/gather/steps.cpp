#include "generator/cuda/linear/gather/steps.h"

#include <algorithm>
#include <bit>

namespace maskforge {
namespace {

using kernels::GatherConfig;
using kernels::GatherRun;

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

}  // namespace

WorkRow RowGroups::outputs(i64 group) const {
  const i64 first = rows(group).begin * mask.block().rows;
  return {0, 0, first, std::min(rows(group).end * mask.block().rows, mask.shape().rows) - first};
}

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

}  // namespace maskforge
