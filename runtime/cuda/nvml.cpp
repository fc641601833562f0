#include "runtime/cuda/nvml.h"

#include <fmt/format.h>

#include <array>

#include "runtime/device.h"
#include "runtime/os/shared_library.h"

namespace maskforge::cuda {
namespace {

// NVML's header is no part of CUDA's runtime packages. Its results are 0 for success.
struct Nvml {
  int (*init)();
  const char* (*error_string)(int result);
  int (*handle_by_uuid)(const char* uuid, void** handle);
  int (*total_energy)(void* handle, unsigned long long* millijoules);

  void check(int result, std::string_view what, std::string_view remedy) const {
    if (result != 0) fail<NoEnergyCounter>("NVML {} ({}); {}", what, error_string(result), remedy);
  }
};

Nvml load_nvml() {
  constexpr std::string_view kRemedy =
      "it comes with the driver, and a container needs the capability 'utility' for it";
  Nvml api{};
  try {
    const SharedLibrary library("NVML", std::array{std::string("libnvidia-ml.so.1")}, kRemedy);
    library.find(api.init, "nvmlInit_v2");
    library.find(api.error_string, "nvmlErrorString");
    library.find(api.handle_by_uuid, "nvmlDeviceGetHandleByUUID");
    library.find(api.total_energy, "nvmlDeviceGetTotalEnergyConsumption");
  } catch (const Error& error) {
    throw NoEnergyCounter(error.what());
  }
  api.check(api.init(), "did not start", kRemedy);
  return api;
}

const Nvml& nvml() {
  static const Nvml kNvml = load_nvml();
  return kNvml;
}

std::string uuid_of(CUdevice device) {
  CUuuid uuid{};
  check(driver().cuDeviceGetUuid(&uuid, device), "cuDeviceGetUuid");
  std::string text = "GPU";
  for (int i = 0; i < 16; ++i) {
    const bool starts_group = i == 0 || (i >= 4 && i <= 10 && i % 2 == 0);
    text += fmt::format("{}{:02x}", starts_group ? "-" : "", std::uint8_t(uuid.bytes[i]));
  }
  return text;
}

}  // namespace

// NVML numbers devices otherwise than CUDA does. A bus id would lead from a MIG slice to its board,
// whose counter has the other slices' energy too.
EnergyCounter::EnergyCounter(CUdevice device) {
  const std::string uuid = uuid_of(device);
  nvml().check(nvml().handle_by_uuid(uuid.c_str(), &handle_), "does not find " + uuid,
               "a MIG slice has no counter of its own");
}

double EnergyCounter::joules() const {
  unsigned long long millijoules = 0;
  nvml().check(nvml().total_energy(handle_, &millijoules), "gives no total energy",
               "not every GPU or virtual machine counts it");
  return static_cast<double>(millijoules) / 1000;
}

}  // namespace maskforge::cuda
