#include "runtime/cuda/device.h"

#include <cstring>

#include "runtime/cuda/capture.h"
#include "runtime/cuda/executable.h"
#include "runtime/cuda/memory.h"
#include "runtime/cuda/nvml.h"
#include "runtime/cuda/nvrtc.h"
#include "runtime/cuda/replay.h"

namespace maskforge::cuda {
namespace {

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

// For all but launches: makes the context current, and leaves the caller's captures valid.
class Upkeep {
 public:
  explicit Upkeep(const Context& context) : scope_(context) { context.release_deferred(); }

 private:
  CaptureMode relaxed_;
  Context::Scope scope_;
};

// Its kernels may still be queued, and cuModuleUnload does not promise to wait for them.
void unload(CUmodule module) {
  wait_for_context();
  driver().cuModuleUnload(module);
}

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

  void check_energy_counter() const override { EnergyCounter(device_at(ordinal_)).joules(); }

  Memory allocate(i64 bytes) const override {
    const Upkeep upkeep(*context_);
    const i64 size = std::max<i64>(bytes, 1);
    CUdeviceptr address = 0;
    const CUresult result = driver().cuMemAlloc(&address, size);
    if (result != CUDA_SUCCESS)
      fail("cannot allocate {} bytes on {}: {}", bytes, spec(), describe(result));
    return own_memory(*context_, address, size);
  }

  Memory allocate_staging(i64 bytes) const override {
    const Upkeep upkeep(*context_);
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

  Place place_of(const void* pointer) const override { return cuda::place_of(pointer, ordinal_); }

  std::shared_ptr<Executable> load(const Program& program) const override {
    const Upkeep upkeep(*context_);
    Resources resources{.context = context_,
                        .can_chain = target_.has(Feature::dependent_launch),
                        .transfers = transfers()};
    upload_tables(program.plan, resources);
    for (const Binary& binary : program.binaries) resources.modules.push_back(module_of(binary));
    if (needs_cublas(program.plan)) resources.cublas = &Cublas::of(context_);
    return make_executable(program.plan, std::move(resources));
  }

  // Another thread's capture stays valid. This thread's own has work that cannot be waited for.
  void synchronize() const override {
    transfer([](CUstream /*stream*/) {
      const CaptureMode own_only(CU_STREAM_CAPTURE_MODE_THREAD_LOCAL);
      const CUresult result = wait_for_context();
      if (result == CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED) {
        fail(
            "cannot wait for the GPU during a graph capture; pack weights and set masks before "
            "the capture begins");
      }
      check(result, "waiting for the GPU");
    });
  }

  std::unique_ptr<Replay> record(const Executable& executable,
                                 std::span<const Call> calls) const override {
    return record_graph(context_, executable, calls);
  }

 private:
  // The context must be current.
  const OwnedStream& transfers() const {
    std::call_once(stream_made_, [this] {
      stream_ = make_stream(*context_);
      spare_byte_ = allocate(1);
    });
    return stream_;
  }

  template <class Enqueue>
  void transfer(Enqueue enqueue) const {
    const Upkeep upkeep(*context_);
    enqueue(transfers().get());
    check(driver().cuStreamSynchronize(transfers().get()), "cuStreamSynchronize");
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
    const std::scoped_lock lock(mutex_);
    std::erase_if(modules_, [](const auto& entry) { return entry.second.expired(); });
    std::weak_ptr<CUmod_st>& loaded = modules_[binary.key];
    if (Module module = loaded.lock()) return module;
    CUmodule handle = nullptr;
    const CUresult result = driver().cuModuleLoadData(&handle, binary.code.data());
    if (result == CUDA_ERROR_INVALID_IMAGE || result == CUDA_ERROR_NO_BINARY_FOR_GPU) {
      fail(
          "the driver, for CUDA {0}, cannot load a kernel: {1}; update the driver, or tune with "
          "NVRTC {0}",
          driver().version / 1000, describe(result));
    }
    check(result, "cuModuleLoadData");
    Module module = context_->own(handle, unload);
    loaded = module;
    return module;
  }

  int ordinal_;
  Target target_;
  std::shared_ptr<const Context> context_;
  mutable std::once_flag stream_made_;
  mutable OwnedStream stream_;
  mutable Memory spare_byte_;  // keeps a page mapped, from which wait_for_context() allocates fast
  mutable std::mutex mutex_;
  mutable std::map<std::string, std::weak_ptr<CUmod_st>> modules_;
};

}  // namespace

int device_count() {
  int count = 0;
  check(driver().cuDeviceGetCount(&count), "cuDeviceGetCount");
  return count;
}

std::shared_ptr<Device> open_device(std::optional<int> ordinal) {
  const int count = device_count();
  if (count == 0) fail<NoGpu>("the CUDA driver finds no device");
  if (ordinal >= count) refuse("there is no device cuda:{}; this machine has {}", *ordinal, count);
  for (int i = 0; i < count && !ordinal; ++i) {
    if (current_device() == device_at(i)) ordinal = i;
  }
  return std::make_shared<CudaDevice>(ordinal.value_or(0));
}

}  // namespace maskforge::cuda
