#include "runtime/cuda/capture.h"

#include <atomic>
#include <map>
#include <set>
#include <thread>

#include "runtime/cuda/context.h"

namespace maskforge::cuda {
namespace {

// What each graph keeps alive, by the id of its capture. A graph has one user object for it all.
struct Retained {
  std::mutex mutex;
  std::map<cuuint64_t, std::set<std::shared_ptr<const void>>> by_capture;
};

// Never destroyed, since the driver may call back while the process exits.
Retained& retained() {
  static auto* const kRetained = new Retained;
  return *kRetained;
}

void on_graph_destroyed(void* id) {
  Context::defer_releases([&] {
    const std::scoped_lock lock(retained().mutex);
    retained().by_capture.erase(reinterpret_cast<cuuint64_t>(id));
  });
}

// cuMemFree waits for the whole context, but is documented only as a call that may. So it is tried
// on a stream that is known to be busy, which has nothing to do with the memory.
bool freeing_waits() {
  constexpr int kAttempts = 3;
  static std::atomic<bool> busy;
  const auto stall = [](void* /*unused*/) {
    std::this_thread::sleep_for(std::chrono::milliseconds(10));
    busy = false;
  };
  const CaptureMode relaxed;
  CUstream stream = nullptr;
  if (driver().cuStreamCreate(&stream, CU_STREAM_NON_BLOCKING) != CUDA_SUCCESS) return false;
  bool was_busy = false;
  bool waited = false;
  for (int i = 0; i < kAttempts && !was_busy; ++i) {
    busy = true;
    CUdeviceptr byte = 0;
    if (driver().cuLaunchHostFunc(stream, stall, nullptr) == CUDA_SUCCESS &&
        driver().cuMemAlloc(&byte, 1) == CUDA_SUCCESS) {
      was_busy = busy;
      waited = driver().cuMemFree(byte) == CUDA_SUCCESS && !busy;
    }
    driver().cuStreamSynchronize(stream);
  }
  driver().cuStreamDestroy(stream);
  return was_busy && waited;
}

}  // namespace

Capture capture_on(CUstream stream) {
  if (stream == nullptr) return {};  // the legacy stream, which cannot be captured
  Capture capture;
  CUstreamCaptureStatus status = CU_STREAM_CAPTURE_STATUS_NONE;
  // The quicker question comes first. If either fails, so does the launch.
  if (driver().cuStreamIsCapturing(stream, &status) != CUDA_SUCCESS ||
      status != CU_STREAM_CAPTURE_STATUS_ACTIVE)
    return {};
  const CUresult result = driver().cuStreamGetCaptureInfo(stream, &status, &capture.id,
                                                          &capture.graph, nullptr, nullptr);
  return result == CUDA_SUCCESS && status == CU_STREAM_CAPTURE_STATUS_ACTIVE ? capture : Capture{};
}

void retain_in_graph(const Capture& capture, std::shared_ptr<const void> object) {
  {
    const std::scoped_lock lock(retained().mutex);
    const auto [entry, is_first] = retained().by_capture.try_emplace(capture.id);
    entry->second.insert(std::move(object));
    if (!is_first) return;
  }
  // If the graph takes no user object, its objects stay for good.
  CUuserObject handle = nullptr;
  void* const id = reinterpret_cast<void*>(capture.id);  // NOLINT(performance-no-int-to-ptr)
  if (driver().cuUserObjectCreate(&handle, id, on_graph_destroyed, 1,
                                  CU_USER_OBJECT_NO_DESTRUCTOR_SYNC) == CUDA_SUCCESS) {
    driver().cuGraphRetainUserObject(capture.graph, handle, 1, CU_GRAPH_USER_OBJECT_MOVE);
  }
}

CUresult wait_for_context() {
  static const bool kFreeingWaits = freeing_waits();
  CUdeviceptr byte = 0;
  if (kFreeingWaits) {
    const CUresult result = driver().cuMemAlloc(&byte, 1);
    if (result == CUDA_SUCCESS) return driver().cuMemFree(byte);
    if (result != CUDA_ERROR_OUT_OF_MEMORY) return result;
  }
  return driver().cuCtxSynchronize();
}

}  // namespace maskforge::cuda
