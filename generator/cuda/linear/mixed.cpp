// Hopper's family for integer weights, and for FP8 experts; see templates/linear/mixed.cuh.

#include "generator/cuda/estimate.h"
#include "generator/cuda/linear/mixed/jobs.h"
#include "generator/cuda/tensor_maps.h"
#include "generator/cuda/tiling.h"

namespace maskforge {
namespace {

using kernels::MixedConfig;

constexpr int kMaxStages = 16;

int tile_cols(const LinearProblem& problem) {
  return tile_side(problem.mask.block().cols, 128 / problem.x_bytes());
}

// Other FP8 layers have `panel`.
bool suits(const LinearProblem& problem) {
  const int group = problem.kernel.format.group;
  const int cols = tile_cols(problem);
  const i64 rows = problem.mask.block().rows;
  const bool suits_format = problem.is_fp8()
                                ? problem.options().experts > 0 && rows % 64 == 0 && cols >= 64
                                : rows % kernels::kCodeStrip == 0 && cols >= 32 &&
                                      (group % cols == 0 || cols % group == 0);
  return suits_format && suits_tma(problem) && problem.shape().rows % 8 == 0 &&
         problem.shape().cols / cols < 1 << (32 - kernels::kMaxStrips);
}

MixedConfig kernel_config(const LinearProblem& problem, const Config& config) {
  MixedConfig c{problem.kernel};
  c.tile_cols = tile_cols(problem);
  c.tokens = config.number("tokens");
  c.warpgroups = config.number("warpgroups");
  c.split = config.number("split");
  const int room = problem.target.shared_bytes - c.shared_bytes();
  c.stages = std::min(kMaxStages, room / c.stage_bytes());
  return c;
}

bool is_valid(const LinearProblem& problem, const MixedConfig& c) {
  return c.warpgroups % problem.sides() == 0 &&
         (!c.is_fp8() || (c.tokens <= 128 && c.tokens != 96)) &&
         c.stages >= kernels::kMixedProducers && c.wanted_registers() <= c.registers() &&
         c.tokens <= std::max<i64>(kernels::kPieceTokens, 2 * problem.max_tokens()) &&
         (c.split == 1 || (c.experts == 0 && problem.options().sm_limit == 0));
}

Candidate estimated(const LinearProblem& problem, const Config& config, const MixedConfig& c,
                    const MixedWork& work) {
  const double jobs = problem.run_tiles(c.tokens) * problem.runs() * work.groups * c.split;
  const double x_rows = std::min<double>(c.tokens, static_cast<double>(problem.batch));
  const double bytes = work.steps * x_rows * c.x_row_bytes() + work.strips * c.strip_bytes();
  const double arithmetic = work.slabs * 64 * c.x_row_bytes() * c.tokens / rates::kWgmmaFlop;
  const double for_each_slab =
      c.is_fp8() ? c.tokens : c.tile_cols * (c.format.code_bits() == 4 ? 1.23 : 1.9);
  const double issue = work.slabs * (for_each_slab + 55) + 120 * work.steps;
  const double walk =
      rates::overlapped(std::hypot(0.89 * arithmetic, issue), 0.0081 * bytes) / c.split;
  const double ends = 3100 + rates::addends_wait_clocks(c.epilogue) +
                      c.warpgroups * (480 + 9.4 * c.tokens) +
                      (c.split > 1 ? 290 * c.split + 5.4 * c.warpgroups * c.tokens : 0);
  const double share = jobs / static_cast<double>(std::max<i64>(
                                  1, rates::reached_processors(problem.processors(), c.split)));
  // The experts' number of tiles is only a mean.
  const double waves = c.experts > 0 && share > 2 ? share + 0.5 : std::ceil(share);
  const double busy =
      walk * (waves + 1.05 * (work.skew - 1)) + (waves - 1) * ends * (c.split > 1 ? 0.78 : 0.63);
  const double l2 = 0.014 * jobs * bytes / c.split / problem.target.processors;
  const double us = waves / rates::kClocksPerUs;
  return {.config = config,
          .estimate_us = rates::estimate_us({ends, busy, l2}, problem.memory_us),
          .limits = {.memory_us = problem.memory_us,
                     .l2_us = bytes / rates::kL2Bytes / c.split * us,
                     .arithmetic_us = arithmetic / c.split * us,
                     .latency_us = (ends + walk) / rates::kClocksPerUs,
                     .l2_bytes = jobs * bytes / c.split}};
}

// A split job's CTAs end with it, and the others are persistent.
Quantity grid(const LinearProblem& problem, const MixedConfig& c, i64 records) {
  if (c.experts > 0) return Quantity::constant(problem.processors());
  Quantity ctas{.scalar = Linear::kBatch, .factor = records, .divisor = c.tokens};
  if (c.split == 1) ctas.limit = problem.processors();
  return ctas;
}

class MixedFamily final : public LinearFamily {
  std::string name() const override { return "mixed"; }
  Traits traits() const override {
    return {.needs = {Feature::wgmma},
            .formats = {ValueFormat::integer, ValueFormat::fp8},
            .gated = true,
            .experts = true,
            .next_norm = true};
  }

  void offer(const LinearProblem& problem, SearchSpace space, Candidates& found) const override {
    if (!suits(problem)) return;
    space.vary("tokens", {16, 32, 64, 96, 128, 192, 256}).vary("warpgroups", {2, 3, 4});
    space.vary("split", {1, 2, 3, 4, 6, 8}).vary("balanced", {0, 1});
    std::map<std::pair<int, int>, MixedWork> works;
    for (const Config& config : space.configs()) {
      const MixedConfig c = kernel_config(problem, config);
      if (!is_valid(problem, c)) continue;
      const int balanced = config.number("balanced");
      const std::pair key{c.warpgroups, balanced};
      if (!works.contains(key)) works[key] = mixed_work(problem, c, balanced != 0);
      found.push_back(estimated(problem, config, c, works.at(key)));
    }
  }

  Plan build(const LinearProblem& problem, const Config& config, Binding binding) const override {
    const MixedConfig c = kernel_config(problem, config);
    MixedTable table = mixed_table(problem, c, config.number("balanced") != 0);
    KernelBuilder kernel(config, binding);
    start_config(kernel, "MixedConfig", c);
    MASKFORGE_FIELDS(kernel, c.tile_cols, c.tokens, c.warpgroups, c.split, c.stages);
    add_linear_operands(kernel, problem);
    add_x_maps(kernel, problem, {c.tokens, c.tile_cols});
    kernel.table("jobs", std::move(table.words));
    kernel.constant("records", table.records);
    kernel.constant("record_words", table.record_words);
    if (c.is_fp8())
      kernel.tensor_map("w_boxes",
                        values_map(problem, {2 * kernels::kCodeStrip, c.tile_cols, false, 1}));
    require_alignment(kernel, problem, 16 / problem.x_bytes(), 8);
    return std::move(kernel).finish({.grid = {grid(problem, c, table.records)},
                                     .threads = c.threads(),
                                     .shared_bytes = c.shared_bytes(),
                                     .cluster = c.split});
  }
};

}  // namespace

const Family& mixed_family() { return instance_of<MixedFamily>(); }

}  // namespace maskforge
