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

// Defines the routine `finish(token, tokens, row, rows)`, which applies the epilogue to a tile of
// sums and writes it to Y. The tile is in scratch memory at `offset`, with `pitch` sums to a token.
void define_finish(Module& module, const LinearProblem& problem, i64 offset, i64 pitch);

}  // namespace maskforge::cpu
