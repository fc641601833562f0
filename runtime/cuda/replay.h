#pragma once

#include "runtime/cuda/context.h"
#include "runtime/device.h"

namespace maskforge::cuda {

// Captures the calls in a CUDA graph, whose replays are timed with events.
std::unique_ptr<Replay> record_graph(const std::shared_ptr<const Context>& context,
                                     const Executable& executable, std::span<const Call> calls);

}  // namespace maskforge::cuda
