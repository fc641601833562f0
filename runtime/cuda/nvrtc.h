#pragma once

#include "runtime/device.h"

namespace maskforge::cuda {

// Compiles to cubin, never to PTX, which a driver older than the compiler could not read. The log
// holds the assembler's report of registers and spills. Needs no GPU.
const Compiler& nvrtc();

}  // namespace maskforge::cuda
