#pragma once

#include "problem/target.h"

namespace maskforge::cpu {

// This machine, as the CPU itself describes it. The architecture is the highest whose every feature
// both the CPU and the operating system support.
Target host_target();

i64 last_cache_bytes();

}  // namespace maskforge::cpu
