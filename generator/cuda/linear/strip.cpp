// Hopper's family for mid-size batches; see templates/linear/strip.cuh.

#include <set>

#include "generator/cuda/estimate.h"
#include "generator/cuda/linear/split_k/space.h"
#include "generator/cuda/tensor_maps.h"
#include "generator/cuda/tiling.h"
#include "templates/linear/strip_config.cuh"

namespace maskforge {
namespace {

using kernels::StripConfig;

constexpr int kMaxAccumulators = 128;  // of a thread
constexpr int kMaxStages = 12;

int accumulators_of(const StripConfig& c) { return c.slabs() * c.width() / 2; }

// The knob `occupancy` says how many CTAs share an SM's shared memory.
StripConfig kernel_config(const LinearProblem& problem, const Config& config) {
  StripConfig c{split_k_config(problem, config, config.number("tile_rows"))};
  c.tile_cols = tile_side(c.block_cols, 64);
  c.warpgroups = config.number("warpgroups");
  c.transposed = config.number("transposed");
  c.depth = config.number("depth");
  // Staging reads several tokens' residuals at once, which a thread's direct stores would prevent.
  c.direct = c.cluster == 1 && c.y_vector == 8 && !problem.options().residual &&
             !c.sums_statistics && c.next_norm == Norm::none;
  const int bytes = problem.target.shared_bytes_each(config.number("resident"));
  c.stages = std::min(kMaxStages, (bytes - c.overhang()) / (c.stage_bytes() + 16));
  return c;
}

int occupancy_of(const LinearProblem& problem, const StripConfig& c) {
  return std::min(problem.target.occupancy(c.shared_bytes()),
                  65536 / (c.threads() * (accumulators_of(c) + 40)));
}

// A chained kernel that may begin early takes the SMs as they fall free, so its CTAs need not land
// in rasterisation order. With a large W, that costs more than the early start gains.
bool delays_next(const LinearProblem& problem, const Config& config, const StripConfig& c) {
  constexpr i64 kLargeBytes = i64{6} << 20;
  return config.number("resident") == 1 && c.group_m > 1 &&
         problem.capacity() * c.block_rows * c.block_cols * problem.element_bytes() >= kLargeBytes;
}

bool is_valid(const LinearProblem& problem, const StripConfig& c) {
  // Warpgroups can split a transposed tile only between its boxes.
  const bool splits_box = c.transposed == 0 && c.width() < c.tile().box_cols();
  if (c.w_transposed && (splits_box || c.depth * c.x_bytes() % 1024 != 0)) return false;
  return c.all_slabs() > 0 && c.width() >= 16 && accumulators_of(c) <= kMaxAccumulators &&
         c.stages >= 2 && c.tokens <= std::max<i64>(problem.batch, 16) &&
         c.shared_bytes() <= problem.target.shared_bytes &&
         (c.tokens >= 64 || (c.transposed != 0) == (c.tile_rows >= 64)) &&
         c.stage_bytes() >= 4096 && (c.depth == 1 || c.stage_bytes() <= 32 * 1024);
}

SplitKCosts costs_of(const LinearProblem& problem, const StripConfig& c) {
  const double tokens = std::min<double>(c.tokens, static_cast<double>(problem.batch));
  const double instructions = c.warpgroups * c.slabs() * c.tile_cols / 16.0;
  const double shared_bytes = instructions * (64 + c.width()) * 32 + c.x_bytes() + c.w_bytes();
  const double arithmetic = instructions * 64 * c.width() * 32 / rates::kWgmmaFlop;
  const double copies = 22 + 1.04 * (tokens + c.tile_rows);
  return {
      .x_bytes = tokens * c.tile_cols * 2,
      .w_bytes = 1.0 * c.w_bytes(),
      .shared_bytes = shared_bytes,
      .arithmetic_clocks = arithmetic,
      .busy_clocks = rates::overlapped_at(3, 0.36 * shared_bytes / rates::kSharedBytes,
                                          1.06 * arithmetic, copies),
      .wait_clocks = rates::overlapped(1300.0 / ((c.stages - 1) * c.depth), 94 + 120.0 / c.depth),
      .start_clocks = 1900 + 590 * c.warpgroups + 34 * c.stages + 0.012 * c.stage_bytes() +
                      0.062 * tokens * c.tile_rows / c.warpgroups + (c.direct ? 0 : 430),
      .overlap = 5,
      .occupancy = occupancy_of(problem, c)};
}

class StripFamily final : public LinearFamily {
  std::string name() const override { return "strip"; }
  Traits traits() const override {
    return {.needs = {Feature::wgmma},
            .row_order = true,
            .live = true,
            .transposed = true,
            .next_norm = true,
            .sums_statistics = true};
  }
  bool can_rotate(const LinearProblem& problem) const override { return problem.has_whole_heads(); }

  void offer(const LinearProblem& problem, SearchSpace base, Candidates& found) const override {
    if (!suits_tma(problem) || !problem.has_blocks_of(16)) return;
    const Shape block = problem.mask.block();
    for (const int tile_rows : std::set{tile_side(block.rows, 128), tile_side(block.rows, 64)}) {
      Splitter splitter = splitter_of_tiles(problem, {tile_rows, tile_side(block.cols, 64)});
      SearchSpace space = SearchSpace(base).set("tile_rows", tile_rows);
      space.vary("tokens", {16, 32, 64, 128, 256}).vary("warpgroups", {1, 2, 4});
      space.vary("transposed", {0, 1}).vary("depth", {1, 2, 4, 8}).vary("resident", {1, 2, 3, 5});
      space.vary("cluster", cluster_sizes(problem));
      for (const Config& config : space.configs()) {
        const StripConfig c = kernel_config(problem, config);
        if (is_valid(problem, c) && occupancy_of(problem, c) == config.number("resident")) {
          offer_split_k(problem, config, c, costs_of(problem, c), splitter, found);
        }
      }
    }
  }

  Plan build(const LinearProblem& problem, const Config& config, Binding binding) const override {
    const StripConfig c = kernel_config(problem, config);
    KernelBuilder kernel = start_split_k(config, binding, "StripConfig", c);
    MASKFORGE_FIELDS(kernel, c.tile_cols, c.warpgroups, c.transposed, c.depth, c.stages, c.direct);
    kernel.field("delays_next", delays_next(problem, config, c));
    KernelBuilder::Geometry geometry = add_tile_items(kernel, problem, config, c, c.tile_cols);
    kernel.next_struct();
    add_x_maps(kernel, problem, {c.tokens, c.tile_cols});
    kernel.tensor_map("w_boxes", values_map(problem, c.tile()));
    geometry.threads = c.threads();
    geometry.shared_bytes = c.shared_bytes();
    geometry.ctas_per_sm = config.number("resident");
    return std::move(kernel).finish(geometry);
  }
};

}  // namespace

const Family& strip_family() { return instance_of<StripFamily>(); }

}  // namespace maskforge
