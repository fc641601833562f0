// The family for the gradient of the weights: its search space and its estimate.

#include <cmath>

#include "generator/cpu/ir/elements.h"
#include "generator/cpu/linear/planes_kernel.h"
#include "generator/cpu/linear/strips.h"
#include "generator/cpu/threads.h"

namespace maskforge::cpu {
namespace {

double estimate_us(const Mask& mask, const Elements& elements, i64 batch, const Target& target,
                   const Config& config) {
  const Planes planes(mask.block(), elements.lanes());
  const double vectors = config.number("vectors");
  const double chunk = static_cast<double>(std::min<i64>(batch, config.number("tokens")));
  const auto strips = static_cast<double>(ceil_div(mask.block().rows, config.number("rows")));
  const double rows = static_cast<double>(mask.block().rows) / strips;
  const double column_bytes = chunk * size_of(elements.accumulator());
  const auto cols = static_cast<double>(mask.shape().cols);

  // Two multiply-adds and two loads a clock, and a latency of four. The first strip brings X.
  const double x_bytes = vectors * elements.lanes() * size_of(elements.accumulator());
  const double bytes_per_clock = column_bytes * cols <= 0.6 * target.shared_bytes ? 24 : 10;
  const double load_clocks = std::max((rows + vectors) / 2, x_bytes / bytes_per_clock / strips);
  const double step_clocks =
      (std::max({rows * vectors / 2, load_clocks, 4.2}) + 0.15 * load_clocks) *
      (1.03 - 0.03 * config.number("prefetch_x"));
  const double tile_clocks =
      chunk / planes.depth * step_clocks + 30 + rows * vectors * (planes.depth > 1 ? 3 : 2);
  const double tiles = static_cast<double>(mask.blocks() * planes.per_block) / vectors +
                       static_cast<double>(mask.grid().rows) * (vectors - 1) / (3 * vectors);
  const double chunks = std::ceil(static_cast<double>(batch) / chunk);
  const double pack_clocks = 4 * static_cast<double>(batch) / elements.lanes();  // for a column
  return launch_us(
      config,
      chunks * tiles * strips * tile_clocks + pack_clocks * static_cast<double>(mask.shape().rows),
      pack_clocks * cols);
}

// Up to one that holds the batch. A longer chunk adds to the gradient less often, but its planes
// leave the caches.
std::vector<int> chunk_lengths(i64 batch, i64 token_bytes, const Target& target) {
  constexpr int kShortest = 32;
  constexpr int kLongest = 512;
  std::vector lengths{kShortest};
  while (lengths.back() < std::min<i64>(batch, kLongest) &&
         lengths.back() * token_bytes <= i64{4} * target.shared_bytes) {
    lengths.push_back(2 * lengths.back());
  }
  return lengths;
}

class PlanesFamily final : public Family {
  std::string name() const override { return "planes"; }

  Candidates candidates(const Problem& problem, const Target& target) const override {
    const auto* const operation = dynamic_cast<const WeightGradient*>(problem.operation.get());
    if (operation == nullptr) return {};
    const i64 batch = ceil_div(operation->tokens(problem.batch), operation->options().parts());
    const Mask& mask = operation->mask();
    const CpuArchitecture& architecture = cpu_architecture(target.arch);
    const Elements elements(operation->options().dtype, architecture);
    SearchSpace space({name(), Layout::bsr, {}});
    space.vary("vectors", {2, 3, 4, kMaxPlanes});
    // Each row and each plane takes a register for its address.
    space.vary("rows", [&](const Config& so_far) {
      const int maximum = (architecture.vector_registers - 1) / so_far.number("vectors") - 1;
      return strip_heights(mask.block(), std::min(maximum, 8));
    });
    space.vary("tokens",
               chunk_lengths(batch, mask.shape().cols * size_of(elements.accumulator()), target));
    space.vary("prefetch_x", {0, 1});
    vary_threads(space, operation->options().threads, target);
    Candidates found;
    for (const Config& config : space.configs()) {
      found.push_back({config, estimate_us(mask, elements, batch, target, config), true});
    }
    return found;
  }

  Plan plan(const Problem& problem, const Target& target, const Config& config,
            Binding /*binding*/) const override {
    return planes_plan(dynamic_cast<const WeightGradient&>(*problem.operation), target, config);
  }
};

}  // namespace

const Family& planes_family() { return instance_of<PlanesFamily>(); }

}  // namespace maskforge::cpu
