// The family for attention: its search space and its estimate.

#include "generator/cpu/attention/attention_kernel.h"
#include "generator/cpu/ir/elements.h"
#include "generator/cpu/threads.h"

namespace maskforge::cpu {
namespace {

// Of a product of one row with one vector of lanes, the loads and the staging of the row included.
double clocks_per_product(const Config& config) {
  const double rows = config.number("rows");
  const double vectors = config.number("vectors");
  const double of_loop = std::max({rows * vectors / 2, (rows + vectors) / 2 + 0.5, 4.0});
  return of_loop / (rows * vectors) + 2.0 / config.number("tile");
}

class AttentionFamily final : public Family {
  std::string name() const override { return "lanes"; }

  Candidates candidates(const Problem& problem, const Target& target) const override {
    const auto* const operation = dynamic_cast<const Attention*>(problem.operation.get());
    if (operation == nullptr) return {};
    const AttentionParameters& options = operation->options();
    const CpuArchitecture& architecture = cpu_architecture(target.arch);
    const int lanes = Elements(options.dtype, architecture).lanes();
    const i64 side = operation->pass() == AttentionPass::decode
                         ? options.queries * heads_in_tile(*operation)
                         : operation->mask_of(0).block().rows;
    SearchSpace space({.family = name()});
    space.vary("vectors", {1, 2, 4}).vary("rows", {4, 8});
    space.vary("tile", [&](const Config& so_far) {
      const int panel = so_far.number("vectors") * lanes;
      const bool fits = (so_far.number("rows") + 1) * so_far.number("vectors") + 1 <
                        architecture.vector_registers;
      std::vector<int> widths;
      for (int width = panel; fits && width <= 64 && (width == lanes || width < 2 * side);
           width *= 2)
        widths.push_back(width);
      return widths;
    });
    vary_threads(space, options.threads, target);

    const double products = operation->flop(problem.batch) / 2 / lanes *
                            (operation->pass() == AttentionPass::backward ? 1.4 : 1);
    Candidates found;
    for (const Config& config : space.configs()) {
      const double spare =
          static_cast<double>(round_up(side, config.number("tile"))) / static_cast<double>(side);
      found.push_back(
          {config, launch_us(config, products * spare * clocks_per_product(config), 0), true});
    }
    return found;
  }

  Plan plan(const Problem& problem, const Target& target, const Config& config,
            Binding binding) const override {
    const auto& operation = dynamic_cast<const Attention&>(*problem.operation);
    return attention_plan(operation, target, config, binding);
  }
};

}  // namespace

const Family& attention_family() { return instance_of<AttentionFamily>(); }

}  // namespace maskforge::cpu
