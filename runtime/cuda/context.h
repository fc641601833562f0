#pragma once

#include <mutex>
#include <optional>

#include "runtime/cuda/driver.h"

namespace maskforge::cuda {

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

  // Owns a handle of this context, and keeps the context alive. The result of `release` is
  // dropped: a destructor must not throw, and at exit the driver may be gone.
  template <class T, class Release>
  std::shared_ptr<T> own(T* handle, Release release) const {
    return {handle, [context = shared_from_this(), release](T* owned) {
              if (driver().cuCtxPushCurrent(context->handle_) != CUDA_SUCCESS) return;
              release(owned);
              driver().cuCtxPopCurrent(nullptr);
            }};
  }

 private:
  CUcontext handle() const;

  CUdevice device_;
  mutable std::once_flag retained_once_;
  mutable CUcontext handle_ = nullptr;
  mutable bool retained_ = false;
};

// The device of the calling thread's context, if it has one.
std::optional<CUdevice> current_device();

}  // namespace maskforge::cuda
