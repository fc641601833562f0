#pragma once

#include "runtime/device.h"

namespace maskforge::cuda {

int device_count();

// Without an ordinal: the device of the calling thread's context, else the first.
std::shared_ptr<Device> open_device(std::optional<int> ordinal);

}  // namespace maskforge::cuda
