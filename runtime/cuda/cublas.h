#pragma once

#include "generator/plan.h"
#include "runtime/cuda/context.h"

struct cublasLtContext;

namespace maskforge::cuda {

// Loads cuBLASLt at the first call, and throws if it is missing.
std::string cublas_version();

// A cuBLASLt handle. The context must be current.
class Cublas {
 public:
  explicit Cublas(const Context& context);
  void launch(const GemmLaunch& gemm, const Call& call, i64 workspace_bytes, CUstream stream) const;

 private:
  std::shared_ptr<cublasLtContext> handle_;
};

}  // namespace maskforge::cuda
