#pragma once

#include <atomic>
#include <functional>
#include <mutex>
#include <optional>

#include "runtime/cuda/driver.h"

namespace maskforge::cuda {

// Sets the thread's stream capture mode for its lifetime. In CUDA's default mode, a call such as
// cuMemAlloc invalidates every capture that is under way, on any thread.
class CaptureMode {
 public:
  explicit CaptureMode(CUstreamCaptureMode mode = CU_STREAM_CAPTURE_MODE_RELAXED);
  CaptureMode(const CaptureMode&) = delete;
  CaptureMode& operator=(const CaptureMode&) = delete;
  ~CaptureMode();

 private:
  CUstreamCaptureMode previous_;
};

// The caller's context if it has one on the device, else the device's primary context. That one is
// retained at first use, since it takes long to make and a lookup needs none.
class Context : public std::enable_shared_from_this<Context> {
 public:
  explicit Context(CUdevice device);
  Context(const Context&) = delete;
  Context& operator=(const Context&) = delete;
  ~Context();

  // Makes the context current for its lifetime, on any thread.
  class Scope {
   public:
    explicit Scope(const Context& context);
    Scope(const Scope&) = delete;
    Scope& operator=(const Scope&) = delete;
    ~Scope();

   private:
    bool pushed_ = false;
  };

  // Unlike the handle, it is never that of another context later. Valid after the first Scope.
  u64 id() const { return id_; }

  // Owns a handle of this context, and keeps the context alive. The last owner may go on any
  // thread, and during a capture. The result of `release` is dropped: a destructor must not throw,
  // and at exit the driver may be gone.
  template <class T, class Release>
  std::shared_ptr<T> own(T* handle, Release release) const {
    return {handle, [context = shared_from_this(), release](T* owned) {
              context->dispose([=] { release(owned); });
            }};
  }

  // Runs `action` in a callback of the driver's, which must not call CUDA. The handles whose last
  // owners it drops wait for release_deferred().
  static void defer_releases(const std::function<void()>& action);
  void release_deferred() const;

 private:
  void open() const;
  void dispose(const std::function<void()>& release) const;

  CUdevice device_;
  mutable std::once_flag retained_once_;
  mutable std::atomic<bool> is_open_ = false;  // quicker to ask than the flag
  mutable CUcontext handle_ = nullptr;
  mutable unsigned long long id_ = 0;
  mutable bool retained_ = false;
};

// The device of the calling thread's context, if it has one.
std::optional<CUdevice> current_device();

using OwnedStream = std::shared_ptr<CUstream_st>;

// A stream that does not wait for the default one. The context must be current.
OwnedStream make_stream(const Context& context);

}  // namespace maskforge::cuda
