// The LLVM module, which is loaded when it is first needed.
#pragma once

#include "runtime/device.h"

namespace maskforge::cpu {

// Compiles LLVM IR to an object file.
const Compiler& llvm();

// The address of a function of an object file. The code stays executable while it has an owner.
std::shared_ptr<void> link_function(ByteView object, const std::string& name);

}  // namespace maskforge::cpu
