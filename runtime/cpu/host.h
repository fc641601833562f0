#pragma once

#include "problem/target.h"

namespace maskforge::cpu {

// Those that the main thread's affinity and the container's CPU quota allow.
int usable_cores();

// This machine, as the CPU itself describes it. The architecture is the highest whose every feature
// both the CPU and the operating system support.
Target host_target();

}  // namespace maskforge::cpu
