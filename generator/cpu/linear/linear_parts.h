// What the CPU families of the linear operation share.
#pragma once

#include "generator/cpu/ir/elements.h"
#include "generator/cpu/linear/runs.h"
#include "generator/cpu/threads.h"
#include "generator/linear_family.h"

namespace maskforge::cpu {

Elements elements_of(const LinearProblem& problem);

// Plain BSR, and the dense matrix as the yardstick. Kernels here gain nothing from square tiles.
bool suits_cpu(Layout layout);

// The families here take every kind of linear operation.
class CpuLinearFamily : public LinearFamily {
  Traits traits() const final {
    return {.formats = {ValueFormat::plain, ValueFormat::fp8, ValueFormat::integer},
            .live = true,
            .transposed = true,
            .gated = true,
            .experts = true,
            .window = true,
            .fp8_output = true};
  }
  Plan with_companions(Plan product, const LinearProblem& problem) const final;  // in fused.cpp
};

// What a deferred norm makes of a token's statistics, in vectors of one lane. In fused.cpp.
struct TokenScale {
  Value factor;
  Value mean;
};
TokenScale token_scale(Routine& routine, const LinearProblem& problem, const Value& token);

// The epilogue visitor: it finishes one token's outputs, and writes them to Y.
class OutputRow {
 public:
  // Its outputs count from `row`.
  OutputRow(Routine& routine, const LinearProblem& problem, const Value& expert, const Value& token,
            const Value& row);
  // accumulator(side) gives those of the outputs from `at` on. Only a gate has a side 1.
  Value finished(const Value& at, const std::function<Value(int side)>& accumulator) const;
  void store(const Value& at, const Value& outputs) const { elements_.store(*y_ + at, outputs); }

 private:
  const LinearProblem& problem_;
  Elements elements_;
  std::optional<Pointer> y_;
  std::optional<Pointer> bias_;
  std::optional<Pointer> residual_;
  std::optional<TokenScale> scale_;
};

// Defines the routine `finish(token, tokens, row, rows)` for runs. It applies the epilogue to a
// tile of accumulators and writes it to Y. The tile is in scratch memory at `offset`, with `pitch`
// accumulators to a token, of which a gated layer has U's in the second half.
// A task then calls run_task(f, run, task, tasks), and writes its share of the rows after all runs.
using RunTask = std::function<void(Routine&, const Run&, const Value&, const Value&)>;
Plan finish_kernel(Module&& module, const LinearProblem& problem, i64 offset, i64 pitch,
                   const RunTask& run_task);

}  // namespace maskforge::cpu
