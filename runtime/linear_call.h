#pragma once

#include "maskforge/linear.h"
#include "problem/linear.h"
#include "runtime/device.h"

namespace maskforge {

// Checks a launch's operands, and fills in all of the call but the weights and the workspace.
Call linear_call(const Linear& operation, const LinearOperands& operands, const Device& device);

// Refuses memory that the device's kernels cannot use. `name` is for the message.
void check_pointer(std::string_view name, const void* pointer, i64 alignment, const Device& device);

}  // namespace maskforge
