// How the runtime calls a CPU kernel.
#pragma once

#include "base/basics.h"

namespace maskforge::cpu {

constexpr std::size_t kMaxArguments = 112;
constexpr i64 kScratchAlignment = 256;

// Does one of `tasks` parts of a launch. Tasks write disjoint outputs, and may run in any order or
// at once. `arguments` has one word for each of the plan's, and `scratch` is the calling thread's
// part of the workspace.
using KernelFunction = void(const i64* arguments, void* scratch, i64 task, i64 tasks);

}  // namespace maskforge::cpu
