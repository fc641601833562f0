// The large-batch family for Hopper; see templates/linear/panel.cuh.

#include <bit>

#include "generator/cuda/linear/fused.h"
#include "generator/cuda/linear/panel/schedule.h"
#include "generator/cuda/linear/panel/space.h"
#include "generator/cuda/tensor_maps.h"
#include "generator/cuda/window.h"
#include "problem/weights/quantized.h"

namespace maskforge {
namespace {

using kernels::PanelConfig;

// A schedule covers enough tokens for a few jobs on each worker, and more while its table is small.
// A longer batch repeats it.
constexpr i64 kMinJobsPerWorker = 6;
constexpr i64 kEntriesPerCta = 320;
constexpr i64 kMaxTokenTiles = (kernels::ScheduleEntry::kNoTokenTile + 1) / 2;

// Bounds on the tables that hold for every mask within a live layer's capacity, for one tile of
// tokens.
struct PanelCapacity {
  PanelCapacity(const LinearProblem& problem, const PanelChoice& choice);

  i64 jobs;         // of the coarser grouping
  i64 longest_job;  // in steps
  i64 steps;        // of either grouping
  i64 words;        // of the table `steps`, with both
};

// Each step has at least one tile or one row, and each CTA of a cluster has words of its own.
PanelCapacity::PanelCapacity(const LinearProblem& problem, const PanelChoice& choice) {
  const kernels::PanelConfig& c = choice.kernel;
  const Shape block = problem.mask.block();
  const i64 rows = ceil_div(problem.mask.shape().rows, c.tile_rows);
  const i64 tiles = problem.capacity() * (block.rows / c.tile_rows) * (block.cols / c.tile_cols);
  const i64 loads_of_job = c.groups_per_job() * ceil_div(problem.mask.shape().cols, c.panel_cols) *
                           ceil_div(c.bits_per_panel(), max_tiles_per_load(c));
  jobs = choice.groups(problem, rows) / c.groups_per_job();
  longest_job = std::min(tiles, loads_of_job) + rows;
  steps = std::min(tiles, (jobs + 1) * loads_of_job) + rows;
  words =
      2 * c.cluster() * (kernels::kStepHeadWords * steps + 2 * tiles + rows) + kernels::kWarpSize;
}

void add_scales(KernelBuilder& kernel, const LinearProblem& problem, const PanelConfig& c) {
  kernel.tensor_map(
      "x_scales", {.buffer = Linear::kXScales,
                   .element_bytes = 4,
                   .sizes = {{.scalar = Linear::kBatch},
                             Quantity::constant(ceil_div(problem.shape().cols, Linear::kFp8Group))},
                   .stride_bytes = {{.scalar = Linear::kXScalesStride, .factor = 4}},
                   .box = {static_cast<u32>(c.tokens), 1}});
  kernel.require({.slot = Linear::kXScales, .multiple = 16});
  kernel.require({.of_buffer = false, .slot = Linear::kXScalesStride, .multiple = 4, .least = 4});
  kernel.input("values", Linear::kW);
  kernel.constant("scales_offset", quantized_layout(problem.operation).scales_offset());
  if (!c.fp8_output) return;
  kernel.output("y_scales", Linear::kYScales);
  kernel.scalar("y_scales_stride", Linear::kYScalesStride);
  kernel.require({.slot = Linear::kY, .multiple = 16});
  kernel.require({.of_buffer = false, .slot = Linear::kYStride, .multiple = 16});
}

void add_operands(KernelBuilder& kernel, const LinearProblem& problem, const PanelChoice& choice) {
  const PanelConfig& c = choice.kernel;
  const Shape shape = problem.shape();
  const auto by_token = [&](int buffer, int stride, i64 cols, int box_cols) {
    return token_map(kernel, buffer, stride, cols, {c.tokens, box_cols}, c.y_bytes());
  };
  const auto by_line = [&](int buffer, int lines) {
    TensorMapArgument map = matrix_map(buffer, Quantity::constant(lines), shape.rows,
                                       Quantity::constant(shape.rows), {1, c.outputs()});
    map.swizzle_bytes = 0;
    return map;
  };

  add_x_maps(kernel, problem, {c.tokens, c.panel_cols});
  kernel.tensor_map("w", values_map(problem, c.tile()));
  if (c.epilogue.bias) kernel.tensor_map("bias", by_line(Linear::kBias, c.epilogue.bias_lines()));
  if (c.epilogue.residual) {
    kernel.tensor_map("residual", by_token(Linear::kResidual, Linear::kResidualStride, shape.rows,
                                           c.output_box_cols()));
  }
  kernel.tensor_map("y", by_token(Linear::kY, Linear::kYStride, shape.rows, c.output_box_cols()));
  kernel.scalar("batch", Linear::kBatch);
  add_images(kernel, c.window);
  if (c.rope.exists()) add_rope_operands(kernel, problem);
  if (c.sums_statistics) {
    add_deferred_operands(kernel, problem);
  } else if (c.epilogue.norm != Norm::none) {
    kernel.tensor_map("scales", scales_map(problem, c.tokens));
  }
  if (c.next_norm != Norm::none) {
    kernel.tensor_map("next_weight", by_line(Linear::kNextWeight, 1));
    add_next_norm_operands(kernel, problem);
  }
  if (c.fp8) add_scales(kernel, problem, c);
  require_alignment(kernel, problem, 16 / c.value_bytes(), 8);
}

i64 round_token_tiles(const LinearProblem& problem, const PanelChoice& choice, i64 jobs,
                      i64 steps) {
  const i64 workers = choice.workers(problem);
  // A power of two, as the batch is, so that the last round is a whole one.
  const auto enough = static_cast<i64>(std::bit_ceil<u64>(
      std::max(ceil_div(kMinJobsPerWorker * workers, jobs), kEntriesPerCta * workers / steps / 2)));
  const i64 all = ceil_div(problem.batch, choice.kernel.cluster_tokens());
  const i64 longest = std::min({all, enough, kMaxTokenTiles});
  if (!problem.window() || longest == all) return longest;
  // Images have any number of pixels, so the round that counts is the one with the fullest waves.
  const auto waves = [&](i64 tiles) {
    return all / tiles * ceil_div(tiles * jobs, workers) + ceil_div(all % tiles * jobs, workers);
  };
  i64 best = longest;
  for (i64 tiles = longest - 1; 2 * tiles >= longest && tiles > 0; --tiles) {
    if (waves(tiles) < waves(best)) best = tiles;
  }
  return best;
}

ScheduleTables deal_entries(const LinearProblem& problem, const PanelChoice& choice,
                            const PanelCapacity& capacity, std::span<const PanelJob> jobs,
                            const std::vector<Assignment>& work, i64 token_tiles) {
  const i64 workers = choice.workers(problem);
  const i64 per_cta =
      problem.is_live() ? token_tiles * capacity.steps / workers + capacity.longest_job + 2 : 0;
  const auto deal_by = [&](auto cost_of) {
    std::vector<double> costs;
    for (const PanelJob& job : jobs) costs.push_back(cost_of(job));
    std::vector<std::vector<Assignment>> lists = schedule(work, costs, workers);
    if (problem.is_live()) lists.resize(workers);
    return schedule_tables(jobs, lists, choice.kernel.cluster(), per_cta);
  };
  ScheduleTables entries = deal_by([](const PanelJob& job) { return job.cost; });
  if (!problem.is_live() || entries.per_cta == per_cta) return entries;
  // Dealt by their steps, no worker gets more than its share and one job.
  return deal_by([](const PanelJob& job) { return static_cast<double>(job.steps.size()); });
}

// Returns the number of CTAs.
i64 add_tables(KernelBuilder& kernel, const LinearProblem& problem, const PanelChoice& choice) {
  const PanelConfig& c = choice.kernel;
  const PanelRows tiling = choice.tiling(problem);
  PanelPrograms programs;
  const auto add_grouping = [&](i64 groups) {
    write_programs(tiling, c, group_rows(tiling, c, choice.costs(), groups, problem.is_live()),
                   choice.step_panels, choice.zeros_at, programs);
    return std::ssize(programs.jobs);
  };
  const i64 groups = choice.groups(problem, tiling.summary().used_rows);
  const i64 coarse_jobs = add_grouping(groups);
  const PanelCapacity capacity(problem, choice);
  i64 steps = 0;
  for (const PanelJob& job : programs.jobs) steps += std::ssize(job.steps);
  const i64 token_tiles = problem.is_live()
                              ? round_token_tiles(problem, choice, capacity.jobs, capacity.steps)
                              : round_token_tiles(problem, choice, coarse_jobs, steps);

  // Where whole groupings leave SMs idle in the last wave, some tiles of tokens take a finer one.
  const i64 workers = choice.workers(problem);
  const i64 idle = round_up(coarse_jobs * token_tiles, workers) - coarse_jobs * token_tiles;
  const i64 fine_tiles = choice.spread && idle < token_tiles ? idle : 0;
  const i64 all_jobs = fine_tiles > 0 ? add_grouping(groups + c.groups_per_job()) : coarse_jobs;

  std::vector<Assignment> work;
  for (i64 tile = 0; tile < token_tiles; ++tile) {
    const bool fine = tile >= token_tiles - fine_tiles;
    for (i64 job = fine ? coarse_jobs : 0; job < (fine ? all_jobs : coarse_jobs); ++job)
      work.push_back({tile, job});
  }
  ScheduleTables entries =
      deal_entries(problem, choice, capacity, programs.jobs, work, token_tiles);
  const i64 ctas = std::ssize(entries.counts);

  programs.words.resize(programs.words.size() + kernels::kWarpSize);
  if (problem.is_live()) programs.words = padded(std::move(programs.words), capacity.words);
  std::vector<u32> heads;
  for (i64 cta = 0; cta < ctas; ++cta) {
    for (i64 warp = 0; warp < kernels::kProducerWarps; ++warp) {
      const u32 step = entries.entries[2 * (cta * entries.per_cta + warp % entries.counts[cta])];
      heads.insert(heads.end(), &programs.words[step], &programs.words[step] + kernels::kWarpSize);
    }
  }
  kernel.table("steps", std::move(programs.words));
  kernel.table("heads", std::move(heads));
  kernel.table("entries", std::move(entries.entries));
  kernel.table("entry_counts", std::move(entries.counts));
  kernel.constant("entries_per_cta", entries.per_cta);
  kernel.constant("round_tokens", token_tiles * c.cluster_tokens());
  return ctas;
}

class PanelFamily final : public LinearFamily {
  std::string name() const override { return "panel"; }
  Traits traits() const override {
    return {.needs = {Feature::wgmma},
            .formats = {ValueFormat::plain, ValueFormat::fp8},
            .live = true,
            .transposed = true,
            .gated = true,
            .window = true,
            .fp8_output = true,
            .next_norm = true,
            .sums_statistics = true};
  }
  bool can_rotate(const LinearProblem& problem) const override { return problem.has_whole_heads(); }

  void offer(const LinearProblem& problem, SearchSpace space, Candidates& found) const override {
    offer_panels(problem, std::move(space), found);
  }

  Plan build(const LinearProblem& problem, const Config& config, Binding binding) const override {
    const PanelChoice choice(problem, config);
    const PanelConfig& c = choice.kernel;
    KernelBuilder kernel(config, binding);
    start_config(kernel, "PanelConfig", c);
    MASKFORGE_FIELDS(kernel, c.tile_rows, c.tile_cols, c.tiles_across, c.panel_cols, c.group,
                     c.tokens, c.warpgroups, c.feed, c.sharing, c.fp8, c.fp8_output,
                     c.tiles_per_block);
    add_operands(kernel, problem, choice);
    const i64 ctas = add_tables(kernel, problem, choice);
    return std::move(kernel).finish({.grid = {Quantity::constant(ctas)},
                                     .threads = c.threads(),
                                     .shared_bytes = kernels::kHopperSharedBytes,
                                     .cluster = c.cluster()});
  }
};

}  // namespace

const Family& panel_family() { return instance_of<PanelFamily>(); }

}  // namespace maskforge
