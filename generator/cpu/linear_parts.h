// What the CPU families of the linear operation share.
#pragma once

#include "generator/cpu/elements.h"
#include "generator/cpu/module.h"
#include "generator/cpu/threads.h"
#include "generator/linear_family.h"

namespace maskforge::cpu {

Elements elements_of(const LinearProblem& problem);

// Plain BSR, and the dense matrix as the yardstick. Kernels here gain nothing from square tiles.
bool suits_cpu(Layout layout);

// Applies the epilogue to sums, and writes them to one token's outputs.
class OutputRow {
 public:
  // Its outputs count from `row`.
  OutputRow(Routine& routine, const LinearProblem& problem, const Value& token, const Value& row);
  void write(const Value& at, Value sums) const;

 private:
  Elements elements_;
  Activation activation_;
  std::optional<Pointer> y_;
  std::optional<Pointer> bias_;
  std::optional<Pointer> residual_;
};

// Defines the routine `finish(token, tokens, row, rows)`, which applies the epilogue to a tile of
// sums and writes it to Y. The tile is in scratch memory at `offset`, with `pitch` sums to a token.
void define_finish(Module& module, const LinearProblem& problem, i64 offset, i64 pitch);

}  // namespace maskforge::cpu
