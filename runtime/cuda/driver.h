// The CUDA driver, loaded at run time.
#pragma once

#include <cuda.h>

#include <memory>

#include "base/basics.h"

namespace maskforge::cuda {

// clang-format off
#define MASKFORGE_DRIVER_FUNCTIONS(F)                                                              \
  F(cuCtxGetCurrent) F(cuCtxGetDevice) F(cuCtxGetId) F(cuCtxPopCurrent) F(cuCtxPushCurrent)        \
  F(cuCtxSynchronize) F(cuDeviceGet) F(cuDeviceGetAttribute) F(cuDeviceGetCount)                   \
  F(cuDeviceGetName) F(cuDeviceGetUuid) F(cuDevicePrimaryCtxRelease) F(cuDevicePrimaryCtxRetain)   \
  F(cuDriverGetVersion) F(cuEventCreate) F(cuEventDestroy) F(cuEventElapsedTime) F(cuEventRecord)  \
  F(cuEventSynchronize) F(cuFuncGetAttribute) F(cuFuncSetAttribute) F(cuGetErrorName)              \
  F(cuGetErrorString) F(cuGraphDestroy) F(cuGraphExecDestroy) F(cuGraphInstantiateWithFlags)       \
  F(cuGraphLaunch) F(cuGraphRetainUserObject) F(cuInit) F(cuLaunchHostFunc) F(cuLaunchKernelEx)    \
  F(cuMemAlloc) F(cuMemAllocHost) F(cuMemFree) F(cuMemFreeHost) F(cuMemcpyAsync)                   \
  F(cuMemsetD8Async) F(cuModuleGetFunction) F(cuModuleLoadData) F(cuModuleUnload)                  \
  F(cuPointerGetAttributes) F(cuStreamBeginCapture) F(cuStreamCreate) F(cuStreamDestroy)           \
  F(cuStreamEndCapture) F(cuStreamIsCapturing) F(cuStreamSynchronize) F(cuTensorMapEncodeIm2col)   \
  F(cuTensorMapEncodeTiled) F(cuThreadExchangeStreamCaptureMode) F(cuUserObjectCreate)
// clang-format on

struct Driver {
#define MASKFORGE_DECLARE(name) decltype(&::name) name;  // NOLINT(bugprone-macro-parentheses)
  MASKFORGE_DRIVER_FUNCTIONS(MASKFORGE_DECLARE)
#undef MASKFORGE_DECLARE
  // As in CUDA 12.0. Newer headers declare another.
  CUresult (*cuStreamGetCaptureInfo)(  // NOLINT(readability-identifier-naming)
      CUstream, CUstreamCaptureStatus*, cuuint64_t*, CUgraph*, const CUgraphNode**, std::size_t*);
  int version = 0;  // 13000 for CUDA 13.0
};

// The machine has no driver, or the driver has no device. Any other Error means that one is broken.
class NoGpu : public Error {
 public:
  using Error::Error;
};

Driver open_driver();

// Loads and initialises it at the first call. A launch makes many, so they are inlined.
inline const Driver& driver() {
  static const Driver kDriver = open_driver();
  return kDriver;
}

// 0 if there is no working driver.
int driver_version();

std::string describe(CUresult result);

inline void check(CUresult result, const char* call) {
  if (result != CUDA_SUCCESS) fail("{} failed: {}", call, describe(result));
}

}  // namespace maskforge::cuda
