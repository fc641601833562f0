#include "runtime/cuda/context.h"

#include <map>

namespace maskforge::cuda {
namespace {

struct Deferred {
  std::mutex mutex;
  std::map<u64, std::vector<std::function<void()>>> by_context;
};

// Never destroyed, since the driver may call back while the process exits.
Deferred& deferred() {
  static auto* const kDeferred = new Deferred;
  return *kDeferred;
}

thread_local bool in_callback = false;

}  // namespace

CaptureMode::CaptureMode(CUstreamCaptureMode mode) : previous_(mode) {
  driver().cuThreadExchangeStreamCaptureMode(&previous_);
}

CaptureMode::~CaptureMode() { driver().cuThreadExchangeStreamCaptureMode(&previous_); }

std::optional<CUdevice> current_device() {
  CUdevice device = 0;
  if (driver().cuCtxGetDevice(&device) != CUDA_SUCCESS) return std::nullopt;
  return device;
}

Context::Context(CUdevice device) : device_(device) {
  if (current_device() == device) check(driver().cuCtxGetCurrent(&handle_), "cuCtxGetCurrent");
}

Context::~Context() {
  if (!retained_ || in_callback) return;
  const CaptureMode relaxed;
  driver().cuDevicePrimaryCtxRelease(device_);
}

void Context::open() const {
  std::call_once(retained_once_, [this] {
    const CaptureMode relaxed;
    if (handle_ == nullptr) {
      const CUresult result = driver().cuDevicePrimaryCtxRetain(&handle_, device_);
      if (result == CUDA_ERROR_DEVICE_UNAVAILABLE) {
        fail(
            "cannot open the GPU: {}; in exclusive-process mode only one process may hold it, so "
            "tune with the command 'maskforge tune' while no other does",
            describe(result));
      }
      check(result, "cuDevicePrimaryCtxRetain");
      retained_ = true;
    }
    check(driver().cuCtxGetId(handle_, &id_), "cuCtxGetId");
  });
  is_open_.store(true, std::memory_order_release);
}

void Context::dispose(const std::function<void()>& release) const {
  if (in_callback) {
    const std::scoped_lock lock(deferred().mutex);
    deferred().by_context[id_].emplace_back(
        [context = shared_from_this(), release] { context->dispose(release); });
    return;
  }
  if (driver().cuCtxPushCurrent(handle_) != CUDA_SUCCESS) return;
  const CaptureMode relaxed;
  release();
  driver().cuCtxPopCurrent(nullptr);
}

void Context::defer_releases(const std::function<void()>& action) {
  in_callback = true;
  action();
  in_callback = false;
}

void Context::release_deferred() const {
  std::vector<std::function<void()>> releases;
  {
    const std::scoped_lock lock(deferred().mutex);
    if (auto entry = deferred().by_context.extract(id_)) releases = std::move(entry.mapped());
  }
  for (const std::function<void()>& release : releases) release();
}

Context::Scope::Scope(const Context& context) {
  CUcontext current = nullptr;
  check(driver().cuCtxGetCurrent(&current), "cuCtxGetCurrent");
  if (!context.is_open_.load(std::memory_order_acquire)) context.open();
  if (current == context.handle_) return;
  check(driver().cuCtxPushCurrent(context.handle_), "cuCtxPushCurrent");
  pushed_ = true;
}

Context::Scope::~Scope() {
  if (pushed_) driver().cuCtxPopCurrent(nullptr);
}

OwnedStream make_stream(const Context& context) {
  CUstream stream = nullptr;
  check(driver().cuStreamCreate(&stream, CU_STREAM_NON_BLOCKING), "cuStreamCreate");
  return context.own(stream, driver().cuStreamDestroy);
}

}  // namespace maskforge::cuda
