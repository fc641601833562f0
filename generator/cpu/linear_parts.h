// What the CPU families of the linear operation share.
#pragma once

#include "generator/cpu/elements.h"
#include "generator/cpu/module.h"
#include "generator/linear_family.h"
#include "generator/search_space.h"

namespace maskforge::cpu {

Elements elements_of(const LinearProblem& problem);

// Plain BSR, and the dense matrix as the yardstick. Kernels here gain nothing from square tiles.
bool suits_cpu(Layout layout);

// The knobs `threads`, up to the request's, and `tasks`, for each thread.
void vary_threads(SearchSpace& space, const LinearProblem& problem);
i64 tasks_of(const Config& config);

// The time of a launch in which each task spends `repeated_clocks`, and all share `clocks`.
double launch_us(const Config& config, double clocks, double repeated_clocks);

// Defines the routine `finish(token, tokens, row, rows)`, which applies the epilogue to a tile of
// sums and writes it to Y. The tile is in scratch memory at `offset`, with `pitch` sums to a token.
void define_finish(Module& module, const LinearProblem& problem, i64 offset, i64 pitch);

}  // namespace maskforge::cpu
