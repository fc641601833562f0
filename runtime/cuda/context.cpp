#include "runtime/cuda/context.h"

namespace maskforge::cuda {

std::optional<CUdevice> current_device() {
  CUdevice device = 0;
  if (driver().cuCtxGetDevice(&device) != CUDA_SUCCESS) return std::nullopt;
  return device;
}

Context::Context(CUdevice device) : device_(device) {
  if (current_device() == device) check(driver().cuCtxGetCurrent(&handle_), "cuCtxGetCurrent");
}

Context::~Context() {
  if (retained_) driver().cuDevicePrimaryCtxRelease(device_);
}

CUcontext Context::handle() const {
  std::call_once(retained_once_, [this] {
    if (handle_ != nullptr) return;
    check(driver().cuDevicePrimaryCtxRetain(&handle_, device_), "cuDevicePrimaryCtxRetain");
    retained_ = true;
  });
  return handle_;
}

Context::Scope::Scope(const Context& context) {
  CUcontext current = nullptr;
  check(driver().cuCtxGetCurrent(&current), "cuCtxGetCurrent");
  if (current == context.handle()) return;
  check(driver().cuCtxPushCurrent(context.handle()), "cuCtxPushCurrent");
  pushed_ = true;
}

Context::Scope::~Scope() {
  if (pushed_) driver().cuCtxPopCurrent(nullptr);
}

}  // namespace maskforge::cuda
