#pragma once

#include "generator/plan.h"
#include "runtime/cuda/context.h"

struct cublasLtContext;

namespace maskforge::cuda {

// Loads cuBLASLt at the first call, and throws if it is missing.
std::string cublas_version();

// A cuBLASLt handle.
class Cublas {
 public:
  // The context's one handle, which is never destroyed: cublasLtDestroy synchronises the device,
  // and would invalidate any capture. The context must be current.
  static const Cublas& of(const std::shared_ptr<const Context>& context);

  explicit Cublas(std::shared_ptr<const Context> context);
  void launch(const GemmLaunch& gemm, const Call& call, i64 workspace_bytes, CUstream stream) const;

 private:
  std::shared_ptr<const Context> context_;
  cublasLtContext* handle_ = nullptr;
};

}  // namespace maskforge::cuda
