// The process in which candidates run, so that one that faults or hangs takes nothing else along.
#pragma once

#include "runtime/device.h"
#include "runtime/os/process.h"

namespace maskforge {

// The hidden subcommand that runs serve_orders(). Its argument is the device.
constexpr const char* kWorkerCommand = "internal-worker";

// Returns when the channel closes, or when a candidate has left the device unusable.
void serve_orders(Channel& channel, const Device& device);

}  // namespace maskforge
