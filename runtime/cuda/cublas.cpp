#include "runtime/cuda/cublas.h"

#include <cublasLt.h>

#include <map>
#include <numeric>

#include "base/dtype.h"
#include "runtime/cuda/toolkit.h"

namespace maskforge::cuda {
namespace {

// The *_internal functions are what the header's inline Init functions call. They fill in
// descriptors on the stack, so a launch allocates nothing.
// clang-format off
#define MASKFORGE_CUBLAS_FUNCTIONS(F)                                                             \
  F(cublasLtCreate) F(cublasLtGetStatusString) F(cublasLtGetVersion)                              \
  F(cublasLtMatmul) F(cublasLtMatmulAlgoGetHeuristic) F(cublasLtMatmulDescInit_internal)          \
  F(cublasLtMatmulDescSetAttribute) F(cublasLtMatmulPreferenceInit_internal)                      \
  F(cublasLtMatmulPreferenceSetAttribute) F(cublasLtMatrixLayoutInit_internal)
// clang-format on

struct Api {
#define MASKFORGE_DECLARE(name) decltype(&::name) name;  // NOLINT(bugprone-macro-parentheses)
  MASKFORGE_CUBLAS_FUNCTIONS(MASKFORGE_DECLARE)
#undef MASKFORGE_DECLARE
};

const Api& api() {
  static const Api kApi = [] {
    const SharedLibrary library =
        open_toolkit_library("cuBLASLt", "libcublasLt.so", "MASKFORGE_CUBLASLT");
    Api loaded{};
#define MASKFORGE_FIND(name) library.find(loaded.name, #name);
    MASKFORGE_CUBLAS_FUNCTIONS(MASKFORGE_FIND)
#undef MASKFORGE_FIND
    return loaded;
  }();
  return kApi;
}

void check(cublasStatus_t status, const char* call) {
  if (status != CUBLAS_STATUS_SUCCESS) {
    fail("{} failed: {}", call, api().cublasLtGetStatusString(status));
  }
}

// A row-major matrix, which cuBLASLt sees transposed.
struct Matrix {
  cublasLtMatrixLayoutOpaque_t layout;
  void* data;
  u32 alignment;

  Matrix(const GemmLaunch::Operand& operand, i64 rows, i64 cols, DType dtype, const Call& call)
      : layout(), data(const_cast<void*>(call.buffers[operand.buffer])) {
    constexpr std::array kTypes{CUDA_R_16F, CUDA_R_16BF, CUDA_R_32F, CUDA_R_64F};
    const i64 stride = operand.stride.in(call);
    check(
        api().cublasLtMatrixLayoutInit_internal(
            &layout, sizeof layout, kTypes.at(static_cast<std::size_t>(dtype)), cols, rows, stride),
        "cublasLtMatrixLayoutInit");
    alignment = std::gcd(reinterpret_cast<std::intptr_t>(data) | stride * size_of(dtype), 256);
  }
};

cublasLtMatmulDescOpaque_t describe(const GemmLaunch& gemm, const Call& call) {
  const bool wide = gemm.dtype == DType::f64;
  cublasLtMatmulDescOpaque_t product{};
  check(api().cublasLtMatmulDescInit_internal(&product, sizeof product,
                                              wide        ? CUBLAS_COMPUTE_64F
                                              : gemm.tf32 ? CUBLAS_COMPUTE_32F_FAST_TF32
                                                          : CUBLAS_COMPUTE_32F,
                                              wide ? CUDA_R_64F : CUDA_R_32F),
        "cublasLtMatmulDescInit");
  const auto set = [&](cublasLtMatmulDescAttributes_t attribute, auto value) {
    check(api().cublasLtMatmulDescSetAttribute(&product, attribute, &value, sizeof value),
          "cublasLtMatmulDescSetAttribute");
  };
  const bool bias = gemm.bias.buffer >= 0;
  set(CUBLASLT_MATMUL_DESC_TRANSA, CUBLAS_OP_T);
  set(CUBLASLT_MATMUL_DESC_EPILOGUE,
      gemm.activation == Activation::relu
          ? (bias ? CUBLASLT_EPILOGUE_RELU_BIAS : CUBLASLT_EPILOGUE_RELU)
          : (bias ? CUBLASLT_EPILOGUE_BIAS : CUBLASLT_EPILOGUE_DEFAULT));
  if (bias) set(CUBLASLT_MATMUL_DESC_BIAS_POINTER, call.buffers[gemm.bias.buffer]);
  return product;
}

}  // namespace

std::string cublas_version() {
  const std::size_t version = api().cublasLtGetVersion();
  return fmt::format("{}.{}", version / 10000, version / 100 % 100);
}

const Cublas& Cublas::of(const std::shared_ptr<const Context>& context) {
  static std::mutex mutex;
  static auto* const kByContext = new std::map<u64, Cublas>;
  const std::scoped_lock lock(mutex);
  return kByContext->try_emplace(context->id(), context).first->second;
}

Cublas::Cublas(std::shared_ptr<const Context> context) : context_(std::move(context)) {
  check(api().cublasLtCreate(&handle_), "cublasLtCreate");
}

void Cublas::launch(const GemmLaunch& gemm, const Call& call, i64 workspace_bytes,
                    CUstream stream) const {
  const i64 m = gemm.m.in(call);
  const i64 n = gemm.n.in(call);
  const i64 k = gemm.k.in(call);
  const bool adds = gemm.c.buffer >= 0;
  // In column-major terms the product is d^T = b a^T, so the two change places.
  Matrix left(gemm.b, n, k, gemm.dtype, call);
  Matrix right(gemm.a, m, k, gemm.dtype, call);
  Matrix c(adds ? gemm.c : gemm.d, m, n, gemm.dtype, call);
  Matrix d(gemm.d, m, n, gemm.dtype, call);
  cublasLtMatmulDescOpaque_t product = describe(gemm, call);

  cublasLtMatmulPreferenceOpaque_t preference{};
  check(api().cublasLtMatmulPreferenceInit_internal(&preference, sizeof preference),
        "cublasLtMatmulPreferenceInit");
  const auto prefer = [&](cublasLtMatmulPreferenceAttributes_t attribute, auto value) {
    check(api().cublasLtMatmulPreferenceSetAttribute(&preference, attribute, &value, sizeof value),
          "cublasLtMatmulPreferenceSetAttribute");
  };
  prefer(CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, workspace_bytes);
  // The other schemes add partial sums in the output's type, or with atomics.
  prefer(CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK, u32{CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE});
  prefer(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES, left.alignment);
  prefer(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES, right.alignment);
  prefer(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES, c.alignment);
  prefer(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES, d.alignment);

  // An algorithm holds for one shape only. cuBLASLt remembers its answers, so asking is cheap.
  std::array<cublasLtMatmulHeuristicResult_t, 8> choices{};
  const int wanted = std::clamp<int>(gemm.rank + 1, 1, choices.size());
  int found = 0;
  check(api().cublasLtMatmulAlgoGetHeuristic(handle_, &product, &left.layout, &right.layout,
                                             &c.layout, &d.layout, &preference, wanted,
                                             choices.data(), &found),
        "cublasLtMatmulAlgoGetHeuristic");
  if (found == 0) fail("cuBLASLt has no algorithm for {} x {} x {}", m, n, k);

  const std::array<float, 2> narrow{0, 1};
  const std::array<double, 2> wide{0, 1};
  const auto scale = [&](bool one) {
    return gemm.dtype == DType::f64 ? static_cast<const void*>(&wide[one ? 1 : 0])
                                    : &narrow[one ? 1 : 0];
  };
  check(api().cublasLtMatmul(handle_, &product, scale(true), left.data, &left.layout, right.data,
                             &right.layout, scale(adds), c.data, &c.layout, d.data, &d.layout,
                             &choices.at(found - 1).algo, call.workspace, workspace_bytes, stream),
        "cublasLtMatmul");
}

}  // namespace maskforge::cuda
