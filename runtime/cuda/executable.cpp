#include "runtime/cuda/executable.h"

namespace maskforge::cuda {
namespace {

constexpr std::size_t kMaxArguments = 24;
constexpr std::size_t kMaxRank = 5;

void encode_map(CUtensorMap& map, const TensorMapArgument& recipe, const Call& call) {
  std::array<cuuint64_t, kMaxRank> sizes{};
  std::array<cuuint64_t, kMaxRank> strides{};
  constexpr std::array<cuuint32_t, kMaxRank> kSteps{1, 1, 1, 1, 1};
  for (std::size_t i = 0; i < recipe.sizes.size(); ++i) sizes.at(i) = recipe.sizes[i].in(call);
  for (std::size_t i = 0; i < recipe.stride_bytes.size(); ++i) {
    strides.at(i) = recipe.stride_bytes[i].in(call);
  }
  // TMA only moves the elements, so their size is all that matters.
  const auto type = recipe.element_bytes == 1   ? CU_TENSOR_MAP_DATA_TYPE_UINT8
                    : recipe.element_bytes == 2 ? CU_TENSOR_MAP_DATA_TYPE_UINT16
                                                : CU_TENSOR_MAP_DATA_TYPE_UINT32;
  const auto swizzle = recipe.swizzle_bytes == 128  ? CU_TENSOR_MAP_SWIZZLE_128B
                       : recipe.swizzle_bytes == 64 ? CU_TENSOR_MAP_SWIZZLE_64B
                       : recipe.swizzle_bytes == 32 ? CU_TENSOR_MAP_SWIZZLE_32B
                                                    : CU_TENSOR_MAP_SWIZZLE_NONE;
  check(driver().cuTensorMapEncodeTiled(
            &map, type, recipe.sizes.size(), const_cast<void*>(call.buffers[recipe.buffer]),
            sizes.data(), strides.data(), recipe.box.data(), kSteps.data(),
            CU_TENSOR_MAP_INTERLEAVE_NONE, swizzle, CU_TENSOR_MAP_L2_PROMOTION_NONE,
            CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE),
        "cuTensorMapEncodeTiled");
}

class CudaExecutable final : public Executable {
 public:
  CudaExecutable(const Plan& plan, Resources resources)
      : launches_(plan.launches),
        workspace_bytes_(plan.workspace_bytes),
        resources_(std::move(resources)) {
    for (Launch& launch : launches_) {
      auto* const kernel = std::get_if<KernelLaunch>(&launch);
      if (kernel == nullptr) continue;
      if (kernel->arguments.size() > kMaxArguments)
        fail("{} has too many arguments", kernel->entry);
      kernel->source = std::string();
      CUmodule module = resources_.modules.at(functions_.size()).get();
      CUfunction& function = functions_.emplace_back();
      check(driver().cuModuleGetFunction(&function, module, kernel->entry.c_str()),
            "cuModuleGetFunction");
      check(driver().cuFuncSetAttribute(function, CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES,
                                        kernel->shared_bytes),
            "cuFuncSetAttribute");
    }
  }

  void launch(const Call& call, Stream stream) const override {
    const Context::Scope scope(*resources_.context);
    auto function = functions_.begin();
    for (const Launch& launch : launches_) {
      if (const auto* const kernel = std::get_if<KernelLaunch>(&launch)) {
        launch_kernel(*kernel, *function++, call, stream);
      } else {
        resources_.cublas->launch(std::get<GemmLaunch>(launch), call, workspace_bytes_, stream);
      }
    }
  }

 private:
  union Value {
    i64 number;
    const void* pointer;
    CUtensorMap map;
  };

  void launch_kernel(const KernelLaunch& kernel, CUfunction function, const Call& call,
                     Stream stream) const {
    std::array<Value, kMaxArguments> values;
    std::array<void*, kMaxArguments> addresses;
    for (std::size_t i = 0; i < kernel.arguments.size(); ++i) {
      const Argument& argument = kernel.arguments[i];
      addresses[i] = &values[i];
      if (const auto* const quantity = std::get_if<Quantity>(&argument)) {
        values[i].number = quantity->in(call);
      } else if (const auto* const buffer = std::get_if<BufferArgument>(&argument)) {
        values[i].pointer = call.buffers[buffer->buffer];
      } else if (const auto* const table = std::get_if<TableArgument>(&argument)) {
        values[i].pointer = resources_.table_starts[table->table];
      } else {
        encode_map(values[i].map, std::get<TensorMapArgument>(argument), call);
      }
    }
    check(driver().cuLaunchKernel(function, kernel.grid[0].in(call), kernel.grid[1].in(call),
                                  kernel.grid[2].in(call), kernel.threads, 1, 1,
                                  kernel.shared_bytes, stream, addresses.data(), nullptr),
          "cuLaunchKernel");
  }

  std::vector<Launch> launches_;
  i64 workspace_bytes_;
  Resources resources_;
  std::vector<CUfunction> functions_;
};

}  // namespace

std::shared_ptr<const Executable> make_executable(const Plan& plan, Resources resources) {
  return std::make_shared<CudaExecutable>(plan, std::move(resources));
}

}  // namespace maskforge::cuda
