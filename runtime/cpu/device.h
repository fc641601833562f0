#pragma once

#include "runtime/cpu/host.h"
#include "runtime/device.h"

namespace maskforge::cpu {

// The host must have every feature of the target's architecture.
std::shared_ptr<Device> open_device(Target target = host_target());

}  // namespace maskforge::cpu
