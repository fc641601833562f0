// The family for large batches: its search space and its estimate.

#include "generator/cpu/linear/linear_parts.h"
#include "generator/cpu/linear/strips.h"
#include "generator/cpu/linear/tile_kernel.h"

namespace maskforge::cpu {
namespace {

constexpr int kMaxVectors = 8;
// In the unrolled loop of the widest panel. It bounds the time of a compile.
constexpr int kMaxProducts = 256;

// Prefetching a Y that stays in the cache gains nothing, and can slow two threads by a third.
bool outgrows_cache(const LinearProblem& problem, const Config& config) {
  const i64 y_bytes = problem.run_tokens() * problem.mask.shape().rows * problem.element_bytes();
  return y_bytes > i64{problem.target.shared_bytes} * config.number("threads");
}

// Rows of Y that are whole pages apart compete for one set of the cache, so they pass through a
// buffer unless the config is `direct`.
bool rows_compete(const LinearProblem& problem) {
  return can_write_directly(problem) &&
         problem.operation.shape().rows * problem.element_bytes() % kPage == 0;
}

double estimate_us(const LinearProblem& problem, const Config& config) {
  const Strips strips(problem, config.number("rows"), config.number("slab"));
  const Elements elements = elements_of(problem);
  const i64 vectors = ceil_div(problem.run_tokens(), elements.lanes());
  const auto panels = static_cast<double>(ceil_div(vectors, config.number("vectors")));
  const double width = static_cast<double>(vectors) / panels;
  const auto subblock = static_cast<double>(strips.subblock());
  const double rows =
      static_cast<double>(problem.mask.block().rows) /
      static_cast<double>(ceil_div(problem.mask.block().rows, config.number("rows")));

  // Two multiply-adds and two loads a clock, a latency of four, and X from L2 if it fits there.
  const double x_bytes = width * elements.lanes() * size_of(elements.accumulator());
  const bool fits =
      x_bytes * static_cast<double>(strips.slab_cols()) <= 0.6 * problem.target.shared_bytes;
  const double load_clocks = std::max((rows + width) / 2, x_bytes / (fits ? 24 : 10));
  const double column_clocks = std::max({rows * width / 2, load_clocks, 4.2}) + 0.15 * load_clocks +
                               1.0 / config.number("unroll") + (elements.is_short() ? rows / 8 : 0);
  const double stalls =
      1.06 - 0.03 * (config.number("prefetch_x") + config.number("prefetch_w")) +
      (outgrows_cache(problem, config) ? -0.01 : 0.01) * config.number("prefetch_y");
  const double strip_clocks = 25 + rows * width * (strips.slabs() > 1 ? 3 : 1);
  const double pack_clocks = 4 * width * static_cast<double>(strips.padded_cols()) * problem.runs();
  const double unpack_clocks = problem.is_quantized() ? strips.values() / 2 : 0;
  // A store that fills its cache line needs it only once.
  const bool fills_lines = elements.lanes() * problem.element_bytes() >= kCacheLine;
  const double store_clocks = 6 + (fills_lines ? -1 : 1) * config.number("direct");
  const double panel_clocks = strips.steps() * (subblock * column_clocks + 1) * stalls +
                              static_cast<double>(strips.count() * strips.slabs()) * strip_clocks +
                              pack_clocks + unpack_clocks +
                              store_clocks * width * static_cast<double>(problem.mask.shape().rows);
  return launch_us(config, panels * panel_clocks * strips.crowding(),
                   tasks_of(config) > 1 ? pack_clocks : 0);
}

// 0 for a single slab, and the widths of equal slabs whose panels take a part of the L2 cache. Each
// slab has an entry for every block row, so there are not many more of those than blocks.
std::set<int> slab_widths(const LinearProblem& problem, int vectors) {
  const i64 cols = problem.mask.shape().cols;
  const i64 panel_bytes = cols * vectors * cpu_architecture(problem.target.arch).vector_bytes;
  const i64 subblocks = Strips(problem, 1).subblocks();
  std::set<int> widths{0};
  if (problem.options().fp8_output) return widths;  // its groups' strips overlap
  // A tap's squares must not straddle slabs.
  if (problem.window() && problem.window()->pitch % elements_of(problem).lanes() != 0)
    return widths;
  for (const int part : {2, 4, 32}) {
    const i64 slabs = ceil_div(panel_bytes * part, problem.target.shared_bytes);
    if (slabs > 1 && 2 * slabs * problem.mask.grid().rows <= subblocks) {
      widths.insert(static_cast<int>(ceil_div(cols, slabs)));
    }
  }
  return widths;
}

class TileFamily final : public CpuLinearFamily {
  std::string name() const override { return "tile"; }

  void offer(const LinearProblem& problem, SearchSpace space, Candidates& found) const override {
    if (!suits_cpu(problem.layout)) return;
    const Shape block = problem.mask.block();
    const int registers = cpu_architecture(problem.target.arch).vector_registers;
    const i64 vectors = ceil_div(problem.run_tokens(), elements_of(problem).lanes());
    std::set<int> widths;
    for (const i64 width : {1, 2, 3, 4, 6, kMaxVectors}) widths.insert(std::min(width, vectors));
    space.vary("vectors", widths);
    // Besides the accumulators, the registers hold one column of the panel and one weight.
    space.vary("rows", [&](const Config& so_far) {
      const int maximum = (registers - 1) / so_far.number("vectors") - 1;
      return maximum > 0 ? strip_heights(block, std::min(maximum, 16)) : std::set<int>();
    });
    space.vary("unroll", [&](const Config& so_far) {
      const i64 subblock = subblock_width(problem);
      const i64 maximum = kMaxProducts / (so_far.number("rows") * so_far.number("vectors"));
      std::set<int> unrolls;
      for (const i64 limit : {i64{4}, std::min<i64>(maximum, 16)}) {
        unrolls.insert(static_cast<int>(subblock / ceil_div(subblock, limit)));
      }
      return unrolls;
    });
    space.vary("slab", [&](const Config& so_far) {
      return slab_widths(problem, so_far.number("vectors"));
    });
    space.vary("prefetch_x", {0, 1}).vary("prefetch_y", {0, 1});
    space.vary("prefetch_w", problem.is_quantized() ? std::vector{0} : std::vector{0, 1});
    space.vary("direct", rows_compete(problem) ? std::vector{0, 1} : std::vector{0});
    vary_threads(space, problem.options().threads, problem.target);
    for (const Config& config : space.configs()) {
      found.push_back({config, estimate_us(problem, config), true});
    }
  }

  Plan build(const LinearProblem& problem, const Config& config, Binding binding) const override {
    return tile_plan(problem, config, binding);
  }
};

}  // namespace

const Family& tile_family() { return instance_of<TileFamily>(); }

}  // namespace maskforge::cpu
