// The knobs with which every CPU family deals its work to threads.
#pragma once

#include "generator/search_space.h"
#include "problem/target.h"

namespace maskforge::cpu {

// `threads`, up to those that are `asked` for or else the target's, and `tasks`, for each thread.
void vary_threads(SearchSpace& space, int asked, const Target& target);
i64 tasks_of(const Config& config);

// A config that is borrowed from another problem or CPU lends its kernel, but not its threads.
bool differ_only_in_threads(const Config& a, const Config& b);

// The time of a launch in which each task spends `repeated_clocks`, and all share `clocks`.
double launch_us(const Config& config, double clocks, double repeated_clocks);

}  // namespace maskforge::cpu
