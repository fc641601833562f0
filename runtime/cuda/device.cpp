#include "runtime/cuda/device.h"

#include <cstring>

#include "runtime/cuda/executable.h"
#include "runtime/cuda/nvrtc.h"
#include "runtime/cuda/replay.h"

namespace maskforge::cuda {
namespace {

CUdeviceptr address_of(const void* pointer) { return reinterpret_cast<CUdeviceptr>(pointer); }

CUdevice device_at(int ordinal) {
  CUdevice device = 0;
  check(driver().cuDeviceGet(&device, ordinal), "cuDeviceGet");
  return device;
}

int attribute(CUdevice device, CUdevice_attribute which) {
  int value = 0;
  check(driver().cuDeviceGetAttribute(&value, which, device), "cuDeviceGetAttribute");
  return value;
}

Target target_of(CUdevice device) {
  std::array<char, 256> name{};
  check(driver().cuDeviceGetName(name.data(), name.size() - 1, device), "cuDeviceGetName");
  const int capability = 10 * attribute(device, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR) +
                         attribute(device, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR);
  if (capability < 75) fail("{} is sm_{}; maskforge needs sm_75 or later", name.data(), capability);
  return {cuda_arch(capability), name.data(),
          attribute(device, CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT),
          attribute(device, CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN)};
}

bool needs_cublas(const Plan& plan) { return plan.kernels().size() < plan.launches.size(); }

class CudaDevice final : public Device {
 public:
  explicit CudaDevice(int ordinal)
      : ordinal_(ordinal),
        target_(target_of(device_at(ordinal))),
        context_(std::make_shared<Context>(device_at(ordinal))) {}

  const Target& target() const override { return target_; }
  std::string spec() const override { return fmt::format("cuda:{}", ordinal_); }
  const Compiler& compiler() const override { return nvrtc(); }

  bool can_run(const Plan& plan) const override {
    try {
      if (needs_cublas(plan)) cublas_version();
      return true;
    } catch (const Error&) {
      return false;
    }
  }

  Memory allocate(i64 bytes) const override {
    const Context::Scope scope(*context_);
    CUdeviceptr address = 0;
    const CUresult result = driver().cuMemAlloc(&address, std::max<i64>(bytes, 1));
    if (result != CUDA_SUCCESS)
      fail("cannot allocate {} bytes on {}: {}", bytes, spec(), describe(result));
    return context_->own(reinterpret_cast<void*>(address),  // NOLINT(performance-no-int-to-ptr)
                         [](void* memory) { driver().cuMemFree(address_of(memory)); });
  }

  Memory allocate_staging(i64 bytes) const override {
    const Context::Scope scope(*context_);
    void* memory = nullptr;
    check(driver().cuMemAllocHost(&memory, std::max<i64>(bytes, 1)), "cuMemAllocHost");
    return context_->own(memory, driver().cuMemFreeHost);
  }

  void copy(void* to, const void* from, i64 bytes) const override {
    if (bytes == 0) return;
    transfer([&](CUstream stream) {
      check(driver().cuMemcpyAsync(address_of(to), address_of(from), bytes, stream),
            "cuMemcpyAsync");
    });
  }

  void fill(void* to, std::uint8_t byte, i64 bytes) const override {
    if (bytes == 0) return;
    transfer([&](CUstream stream) {
      check(driver().cuMemsetD8Async(address_of(to), byte, bytes, stream), "cuMemsetD8Async");
    });
  }

  Place place_of(const void* pointer) const override {
    unsigned type = 0;  // stays 0 for memory that CUDA does not know
    int ordinal = 0;
    unsigned managed = 0;
    std::array attributes{CU_POINTER_ATTRIBUTE_MEMORY_TYPE, CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL,
                          CU_POINTER_ATTRIBUTE_IS_MANAGED};
    std::array<void*, 3> answers{&type, &ordinal, &managed};
    check(driver().cuPointerGetAttributes(attributes.size(), attributes.data(), answers.data(),
                                          address_of(pointer)),
          "cuPointerGetAttributes");
    if (type == 0) return Place::host;
    const bool elsewhere = type == CU_MEMORYTYPE_DEVICE && managed == 0 && ordinal != ordinal_;
    return elsewhere ? Place::other_device : Place::device;
  }

  std::shared_ptr<Executable> load(const Program& program) const override {
    const Context::Scope scope(*context_);
    Resources resources{context_, target_.capability() >= 90};
    upload_tables(program.plan, resources);
    const std::scoped_lock lock(mutex_);
    for (const Binary& binary : program.binaries) resources.modules.push_back(module_of(binary));
    if (needs_cublas(program.plan) && !cublas_) cublas_ = std::make_shared<Cublas>(*context_);
    resources.cublas = cublas_;
    return make_executable(program.plan, std::move(resources));
  }

  void synchronize() const override {
    const Context::Scope scope(*context_);
    check(driver().cuCtxSynchronize(), "cuCtxSynchronize");
  }

  std::unique_ptr<Replay> record(const Executable& executable,
                                 std::span<const Call> calls) const override {
    return record_graph(context_, executable, calls);
  }

 private:
  template <class Enqueue>
  void transfer(Enqueue enqueue) const {
    const Context::Scope scope(*context_);
    std::call_once(stream_made_, [this] { stream_ = make_stream(*context_); });
    enqueue(stream_.get());
    check(driver().cuStreamSynchronize(stream_.get()), "cuStreamSynchronize");
  }

  void upload_tables(const Plan& plan, Resources& resources) const {
    if (plan.tables.empty()) return;
    constexpr i64 kWordsPerLine = 32;
    std::vector<u32> words;
    std::vector<std::size_t> starts;
    for (const std::vector<u32>& table : plan.tables) {
      starts.push_back(words.size());
      words.insert(words.end(), table.begin(), table.end());
      words.resize(round_up(std::ssize(words), kWordsPerLine));
    }
    resources.tables = allocate(std::ssize(bytes_of(words)));
    copy(resources.tables.get(), words.data(), std::ssize(bytes_of(words)));
    for (const std::size_t start : starts) {
      resources.table_starts.push_back(static_cast<const u32*>(resources.tables.get()) + start);
    }
  }

  Module module_of(const Binary& binary) const {
    Module& module = modules_[binary.key];
    if (module) return module;
    CUmodule handle = nullptr;
    const CUresult result = driver().cuModuleLoadData(&handle, binary.code.data());
    if (result == CUDA_ERROR_INVALID_IMAGE || result == CUDA_ERROR_NO_BINARY_FOR_GPU) {
      fail(
          "the driver, for CUDA {0}, cannot load a kernel: {1}; update the driver, or tune with "
          "NVRTC {0}",
          driver().version / 1000, describe(result));
    }
    check(result, "cuModuleLoadData");
    return module = context_->own(handle, driver().cuModuleUnload);
  }

  int ordinal_;
  Target target_;
  std::shared_ptr<const Context> context_;
  mutable std::once_flag stream_made_;
  mutable OwnedStream stream_;
  mutable std::mutex mutex_;
  mutable std::map<std::string, Module> modules_;
  mutable std::shared_ptr<const Cublas> cublas_;
};

}  // namespace

int device_count() {
  int count = 0;
  check(driver().cuDeviceGetCount(&count), "cuDeviceGetCount");
  return count;
}

std::shared_ptr<Device> open_device(std::optional<int> ordinal) {
  const int count = device_count();
  if (count == 0) fail("the CUDA driver finds no device");
  if (ordinal >= count) refuse("there is no device cuda:{}; this machine has {}", *ordinal, count);
  for (int i = 0; i < count && !ordinal; ++i) {
    if (current_device() == device_at(i)) ordinal = i;
  }
  return std::make_shared<CudaDevice>(ordinal.value_or(0));
}

}  // namespace maskforge::cuda
