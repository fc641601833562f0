// The family that declines nothing; see templates/linear/fma.cuh.

#include <numeric>
#include <set>

#include "generator/cuda/estimate.h"
#include "generator/cuda/tiling.h"
#include "generator/linear_family.h"
#include "templates/linear/fma_config.cuh"

namespace maskforge {
namespace {

using kernels::FmaConfig;

constexpr int kWarps = 4;

FmaConfig kernel_config(const LinearProblem& problem, const Config& config) {
  FmaConfig c{problem.kernel};
  c.strip_rows = config.number("strip_rows");
  c.thread_tokens = config.number("thread_tokens");
  c.lanes = config.number("lanes");
  c.vector = config.number("vector");
  c.warps = kWarps;
  return c;
}

bool fits_registers(const LinearProblem& problem, const FmaConfig& c) {
  const int words = problem.element_bytes() == 8 ? 2 : 1;
  return words * c.strip_rows * (problem.sides() * c.thread_tokens + c.vector) <= 96;
}

Candidate estimated(const LinearProblem& problem, const Config& config, const FmaConfig& c,
                    i64 longest_row) {
  const auto strips = static_cast<double>(problem.mask.grid().rows * c.strips_per_block());
  const double warps = strips * problem.run_tiles(c.tokens());
  const double iterations_per_block = 1.0 * c.block_cols / (c.lanes * c.vector);
  const double iterations = 0.5 + iterations_per_block *
                                      static_cast<double>(problem.mask.blocks()) /
                                      static_cast<double>(problem.mask.grid().rows);
  // L1 serves one 128-byte line a clock, and lanes that straddle blocks touch several.
  const double run_bytes = std::min(c.lanes * c.vector, c.block_cols) * problem.element_bytes();
  const double lines = kernels::kWarpSize * c.vector * problem.element_bytes() /
                       std::min(run_bytes, rates::kSharedBytes);
  const double load_clocks = c.thread_tokens * lines + c.strip_rows + 1;
  const double accumulators = c.strip_rows * c.thread_tokens;
  const double unpacking = problem.is_quantized() ? c.strip_rows * (6 * c.vector + 8) : 0;
  const double issue_clocks =
      (accumulators * c.vector + 3 * (c.strip_rows + c.thread_tokens) + 12 + unpacking) / 4;
  const double l2_clocks = c.lanes * c.vector * problem.element_bytes() *
                           (c.strip_rows + c.tokens() / 2.0) / rates::kL2Bytes;
  const double gathering = problem.is_transposed() ? 1.8 * c.strip_rows * c.lanes : 0;
  const double iteration = rates::overlapped_at(3, 1.8 * (load_clocks + gathering),
                                                1.5 * issue_clocks, 0.91 * l2_clocks);
  const double busy =
      warps * (iterations * iteration + 2.2 * accumulators) / problem.target.processors;
  const double waiting =
      (840 + 13 * issue_clocks) * iterations_per_block * static_cast<double>(longest_row);
  const double serial = 3600 + rates::addends_wait_clocks(c.epilogue);
  const double iterations_us = warps * iterations / problem.target.processors / rates::kClocksPerUs;
  return {.config = config,
          .estimate_us = rates::estimate_us({serial, std::hypot(busy, waiting)}, problem.memory_us),
          .universal = c.vector == 1,
          .limits = {.memory_us = problem.memory_us,
                     .l2_us = iterations_us * l2_clocks,
                     .shared_us = iterations_us * load_clocks,
                     .arithmetic_us = iterations_us * issue_clocks,
                     .latency_us = rates::kLaunchUs + waiting / rates::kClocksPerUs,
                     .l2_bytes = warps * iterations * l2_clocks * rates::kL2Bytes}};
}

class FmaFamily final : public LinearFamily {
  std::string name() const override { return "fma"; }
  Traits traits() const override {
    return {.formats = {ValueFormat::plain, ValueFormat::fp8, ValueFormat::integer},
            .row_order = true,
            .live = true,
            .transposed = true,
            .gated = true,
            .experts = true,
            .window = true};
  }

  void offer(const LinearProblem& problem, SearchSpace space, Candidates& found) const override {
    const Shape block = problem.mask.block();
    const int widest = problem.vector_size(std::gcd(block.cols, problem.operation.x_cols()));
    const i64 longest_row = longest_row_of(problem.mask);

    space.vary("strip_rows", even_lengths(block.rows)).vary("vector", std::set{1, widest});
    space.vary("thread_tokens", {1, 2, 4, 8}).vary("lanes", {4, 8, 32});
    for (const Config& config : space.configs()) {
      const FmaConfig c = kernel_config(problem, config);
      if (c.tokens() > problem.max_tokens() || !fits_registers(problem, c)) continue;
      found.push_back(estimated(problem, config, c, longest_row));
    }
  }

  Plan build(const LinearProblem& problem, const Config& config, Binding binding) const override {
    const FmaConfig c = kernel_config(problem, config);
    const Mask& mask = problem.mask;
    KernelBuilder kernel(config, binding);
    start_config(kernel, "FmaConfig", c);
    MASKFORGE_FIELDS(kernel, c.strip_rows, c.thread_tokens, c.lanes, c.vector, c.warps);
    add_linear_operands(kernel, problem);
    kernel.table("row_start", {mask.row_start().begin(), mask.row_start().end()});
    kernel.table("columns", block_table(problem, mask.columns()));
    if (problem.options().parts() > 1) kernel.constant("part_rows", problem.part_block_rows());
    add_slots(kernel, problem);
    require_alignment(kernel, problem, c.vector, 1);
    const i64 ctas = ceil_div(problem.part_block_rows() * c.strips_per_block(), c.warps);
    return std::move(kernel).finish(
        {.grid = token_grid(ctas, c.tokens(), problem.runs()), .threads = c.threads()});
  }
};

}  // namespace

const Family& fma_family() { return instance_of<FmaFamily>(); }

}  // namespace maskforge
