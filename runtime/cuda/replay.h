#pragma once

#include "runtime/cuda/context.h"
#include "runtime/device.h"

namespace maskforge::cuda {

using OwnedStream = std::shared_ptr<CUstream_st>;

// A stream that does not wait for the default one. The context must be current.
OwnedStream make_stream(const Context& context);

// Captures the calls in a CUDA graph, whose replays are timed with events.
std::unique_ptr<Replay> record_graph(const std::shared_ptr<const Context>& context,
                                     const Executable& executable, std::span<const Call> calls);

}  // namespace maskforge::cuda
