// The GPU's family for a selection; see templates/selection/. Reading Q and K once is most of its
// time, so it has no knobs.

#include "generator/cuda/attention/family.h"
#include "generator/cuda/rates.h"
#include "problem/ops/selection/selection.h"
#include "templates/selection/selection_config.cuh"

namespace maskforge {
namespace {

using A = Attention;
using S = Selection;

static_assert(kernels::kScoreTile == S::kScoreTile);
static_assert(kernels::kLargestScore == static_cast<float>(S::kLargestScore));

// The config, and kernels::SelectionWorkspace.
KernelBuilder started(Plan earlier, std::string name, const Selection& operation) {
  kernels::SelectionConfig c{};
  copy_fields<SelectionParameters>(operation.options(), c);
  c.element = operation.options().dtype;
  c.block_rows = static_cast<int>(operation.mask().block().rows);
  c.block_cols = static_cast<int>(operation.mask().block().cols);
  KernelBuilder kernel(std::move(earlier), std::move(name), Binding::live);
  kernel.set_config("SelectionConfig");
  MASKFORGE_FIELDS(kernel, c.element, c.heads, c.key_heads, c.head_size, c.block_rows, c.block_cols,
                   c.causal, c.window, c.align_first);
  kernel.workspace("workspace", 0, {.scalar = S::kWorkspaceBytes});
  kernel.scalars({{"key_means_at", S::kKeyMeansAt},
                  {"scores_at", S::kScoresAt},
                  {"score_pitch", S::kScorePitch},
                  {"query_blocks", S::kQueryBlocks},
                  {"key_blocks", S::kKeyBlocks}});
  kernel.next_struct();
  return kernel;
}

void add_sequences(KernelBuilder& kernel) {
  kernel.input("query_starts", A::kQueryStarts);
  kernel.input("query_lengths", A::kQueryLengths);
  kernel.input("key_starts", A::kKeyStarts);
  kernel.input("key_lengths", A::kKeyLengths);
  kernel.scalars({{"sequences", A::kSequences}, {"queries", A::kQueries}, {"keys", A::kKeys}});
  kernel.next_struct();
}

KernelBuilder::Geometry warp_for_each(S::Scalar jobs) {
  return {.grid = {Quantity{.scalar = jobs, .divisor = kernels::kSelectionWarps}},
          .threads = kernels::kSelectionWarps * kernels::kWarpSize};
}

class PooledFamily final : public Family {
  std::string name() const override { return "pooled"; }

  Candidates candidates(const Problem& problem, const Target& target) const override {
    const auto* const operation = dynamic_cast<const Selection*>(problem.operation.get());
    if (operation == nullptr || !runs_on_tensor_cores(operation->dense(), target)) return {};
    const Limits limits{.memory_us = operation->bytes(problem.batch) / rates::kMemoryBytesPerUs,
                        .arithmetic_us = operation->flop(problem.batch) / rates::kFmaFlop /
                                         target.processors / rates::kClocksPerUs,
                        .latency_us = 3 * rates::kLaunchUs};
    return {{{name()}, limits.memory_us + limits.arithmetic_us + limits.latency_us, true, limits}};
  }

  Plan plan(const Problem& problem, const Target& /*target*/, const Config& config,
            Binding /*binding*/) const override {
    const auto& operation = dynamic_cast<const Selection&>(*problem.operation);
    KernelBuilder means = started({.config = config}, "block_means", operation);
    add_sequences(means);
    add_tensors(means, {A::kQ, A::kK});
    Plan plan = std::move(means).finish(warp_for_each(S::kMeans));

    plan = started(std::move(plan), "block_scores", operation)
               .finish({.grid = {Quantity{.scalar = S::kScoreTiles}},
                        .threads = kernels::kScoreThreads});

    KernelBuilder choice = started(std::move(plan), "block_choice", operation);
    add_sequences(choice);
    choice.output("counts", A::kCounts);
    choice.output("indices", A::kIndices);
    choice.scalars({{"list_pitch", A::kListPitch},
                    {"list_rows", S::kListRows},
                    {"scale_bits", A::kScale},
                    {"count", S::kCount},
                    {"share_bits", S::kShare},
                    {"local", S::kLocal},
                    {"first", S::kFirst},
                    {"text_start", S::kTextStart}});
    return std::move(choice).finish(warp_for_each(S::kLists));
  }
};

}  // namespace

const Family& pooled_family() { return instance_of<PooledFamily>(); }

}  // namespace maskforge
