#pragma once

#include "runtime/device.h"

namespace maskforge::cpu {

// Links the program's kernels, and starts the threads that they use.
std::shared_ptr<Executable> make_executable(const Program& program);

}  // namespace maskforge::cpu
