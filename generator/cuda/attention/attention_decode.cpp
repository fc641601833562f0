// Attention's decoding step; see templates/attention/attention_decode.cuh.

#include <numeric>

#include "generator/cuda/attention/family.h"
#include "generator/cuda/rates.h"

namespace maskforge {
namespace {

using kernels::AttentionConfig;
using enum Attention::Buffer;

AttentionConfig kernel_config(const AttentionSide& side, const Config& config) {
  const AttentionParameters& options = side.operation().options();
  const Shape shape = side.operation().mask_of(0).shape();
  AttentionConfig c = side.config(kernels::kStripRows, config.number("step"));
  c.chunk = std::gcd(c.chunk, options.page_size);
  c.stages = config.number("stages");
  c.queries = options.queries;
  c.page_size = options.page_size;
  c.first_position = static_cast<int>(shape.cols - shape.rows);
  c.splits = config.number("splits");
  c.slices = config.number("slices");
  c.tma = config.number("tma") != 0;
  c.clustered = config.knobs.contains("cluster");
  c.early = options.chained;
  return c;
}

i64 jobs_of(const AttentionConfig& c) { return i64{c.heads} / c.packed_heads() * c.row_tiles(); }

int shared_bytes(const AttentionConfig& c) {
  return c.slices * kernels::slice_bytes(c) + c.inbox_bytes();
}

int occupancy_of(const AttentionConfig& c, const Target& target) {
  return std::min(12 / c.slices, target.occupancy(shared_bytes(c)));
}

Candidate estimated(const Config& config, const AttentionConfig& c, const Problem& problem,
                    const Target& target) {
  constexpr double kLookUps = 4;  // length, list, page, and then the keys
  const double bytes = problem.operation->bytes(problem.batch);
  const auto ctas = static_cast<double>(problem.batch * jobs_of(c) * c.splits);
  const double steps = std::max(1.0, bytes / ctas / c.slices / (2 * c.step_bytes()));
  const double waves = std::ceil(ctas / target.processors / occupancy_of(c, target));
  const double step_clocks =
      std::max(c.step * 40.0, 1.5 * rates::kMemoryLatencyClocks / (c.stages - 1));
  const double latency_us = waves *
                            (kLookUps * rates::kMemoryLatencyClocks / 2 + steps * step_clocks) /
                            rates::kClocksPerUs;
  const double memory_us = bytes / rates::kMemoryBytesPerUs;
  const double launches = c.clustered ? 1.25 : c.splits > 1 ? 1.7 + c.splits / 200.0 : 1;
  // To start early, a CTA must fit beside one of the kernel ahead. The more of that room it uses,
  // the more keys it has by then.
  const double room = 1.0 * shared_bytes(c) / target.shared_bytes_each(2);
  const double late_us = !c.early ? 0 : room > 1 ? rates::kLaunchUs : 0.1 * memory_us * (1 - room);
  return {config,
          rates::kLaunchUs * (launches + (c.tma ? 0 : 0.5)) + late_us +
              rates::overlapped(memory_us, latency_us),
          true,
          {.memory_us = memory_us, .latency_us = rates::kLaunchUs + latency_us, .l2_bytes = bytes}};
}

class AttentionDecodeFamily final : public Family {
  std::string name() const override { return "attention_decode"; }

  Candidates candidates(const Problem& problem, const Target& target) const override {
    const Attention* const operation = attention_of(problem, target);
    if (operation == nullptr || operation->pass() != AttentionPass::decode) return {};
    const AttentionSide side(*operation, kernels::Role::output);
    SearchSpace space({name()});
    space.vary("step", {16, 32, 64}).vary("stages", {2, 3, 4, 6});
    space.vary("slices", {1, 2, 4, 8})
        .vary("splits", {1, 2, 4, 8, 12, 16, 24, 32, 48, 64, 96, 128});
    space.vary("tma", {0, 1});
    std::vector<Config> configs = space.configs();
    for (const Config& config : space.configs()) {
      const int splits = config.number("splits");
      if (target.has(Feature::clusters) && splits > 1 && splits <= kernels::kMaxCluster)
        configs.push_back(Config(config).set("cluster", splits));
    }
    Candidates found;
    for (const Config& config : configs) {
      const AttentionConfig c = kernel_config(side, config);
      if (c.tma && !target.has(Feature::tma)) continue;
      // Wide heads leave no registers for long steps, and a lane sends at most four floats.
      if (c.width() > 128 && (c.clustered || c.step > (c.width() > 192 ? 16 : 32))) continue;
      const i64 warps = problem.batch * jobs_of(c) * c.splits * c.slices;
      if (occupancy_of(c, target) > 0 && (c.splits == 1 || warps <= i64{32} * target.processors))
        found.push_back(estimated(config, c, problem, target));
    }
    return found;
  }

  Plan plan(const Problem& problem, const Target& target, const Config& config,
            Binding binding) const override {
    const auto& operation = dynamic_cast<const Attention&>(*problem.operation);
    const AttentionSide side(operation, kernels::Role::output);
    const AttentionConfig c = kernel_config(side, config);
    const Quantity sequences{.scalar = Attention::kSequences};

    KernelBuilder kernel(config, binding);
    start_attention(kernel, operation, c,
                    {c.tma ? std::vector{kQ, kO} : std::vector{kQ, kK, kV, kO}});
    side.add_lists(kernel, c, side.lists(c));
    kernel.next_struct();
    kernel.input("page_table", kPageTable);
    kernel.scalar("page_table_pitch", Attention::kPageTablePitch);
    kernel.scalar("pages", Attention::kPages);
    if (c.tma) {
      kernel.tensor_map("streamed", rows_map(kK, c.head_size, c.key_heads, c.chunk));
      kernel.tensor_map("streamed_second", rows_map(kV, c.size_of(1), c.key_heads, c.chunk));
    }
    Plan plan = std::move(kernel).finish(
        {.grid = {Quantity::constant(jobs_of(c)), Quantity::constant(c.splits), sequences},
         .threads = c.slices * kernels::kWarpSize,
         .shared_bytes = shared_bytes(c),
         .cluster_y = c.clustered ? c.splits : 1});
    if (c.splits == 1 || c.clustered) return plan;

    KernelBuilder join(std::move(plan), "attention_join", binding);
    start_attention(join, operation, c, {std::vector{kO}});
    return std::move(join).finish(join_geometry(
        c, target,
        {Quantity{.scalar = Attention::kQueries}, Quantity::constant(c.heads), sequences}));
  }
};

}  // namespace

const Family& attention_decode_family() { return instance_of<AttentionDecodeFamily>(); }

}  // namespace maskforge
