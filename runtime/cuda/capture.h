// Living with the caller's CUDA graph captures.
#pragma once

#include "runtime/cuda/driver.h"

namespace maskforge::cuda {

struct Capture {
  cuuint64_t id = 0;
  CUgraph graph = nullptr;  // null if the stream is not being captured
};

Capture capture_on(CUstream stream);

// The graph, and each clone and instance of it, keeps the object alive. The context must be
// current.
void retain_in_graph(const Capture& capture, std::shared_ptr<const void> object);

// Waits for all work in the current context, as cuCtxSynchronize does, which however invalidates
// every capture in it whatever the thread's capture mode. This one obeys that mode.
CUresult wait_for_context();

}  // namespace maskforge::cuda
