#include "runtime/cuda/driver.h"

#include <dlfcn.h>
#include <unistd.h>

#include <array>
#include <cstdlib>

#include "runtime/os/shared_library.h"

namespace maskforge::cuda {
namespace {

// Every function is asked for as it was in this version, whatever headers the build had.
constexpr int kInterfaceVersion = 12000;

std::string describe(const Driver& api, CUresult result) {
  const char* name = nullptr;
  const char* text = nullptr;
  if (api.cuGetErrorName(result, &name) != CUDA_SUCCESS ||
      api.cuGetErrorString(result, &text) != CUDA_SUCCESS) {
    return fmt::format("CUDA error {}", static_cast<int>(result));
  }
  return fmt::format("{} ({})", text, name);
}

constexpr const char* kDriverFile = "libcuda.so.1";

bool gpus_are_hidden() {
  const char* const visible = std::getenv("CUDA_VISIBLE_DEVICES");
  return visible != nullptr && (*visible == '\0' || *visible == '-');
}

// Not if the file is there but cannot be loaded, or if what it depends on is missing.
bool driver_is_absent() {
  if (::dlopen(kDriverFile, RTLD_NOW | RTLD_LOCAL) != nullptr) return false;
  const std::string_view cause = ::dlerror();
  return cause.starts_with(fmt::format("{}: ", kDriverFile));  // a file that was found has a path
}

void start(const Driver& api) {
  const CUresult result = api.cuInit(0);
  if (result == CUDA_SUCCESS) return;
  // The toolkit's stub stands in for a driver in images that are made to build.
  const bool only_stub = result == CUDA_ERROR_STUB_LIBRARY && ::access("/dev/nvidiactl", F_OK) != 0;
  if (result == CUDA_ERROR_NO_DEVICE || only_stub)
    fail<NoGpu>("the CUDA driver finds no device: {}", describe(api, result));
  fail("the CUDA driver did not start: {}", describe(api, result));
}

Driver load_driver() {
  if (driver_is_absent()) {
    fail<NoGpu>(
        "cannot load the CUDA driver (there is no {}); this needs an NVIDIA GPU and its driver",
        kDriverFile);
  }
  const SharedLibrary library("the CUDA driver", std::array{std::string(kDriverFile)},
                              "it is damaged");
  decltype(&::cuGetProcAddress_v2) get_address = nullptr;
  library.find(get_address, "cuGetProcAddress_v2");
  const auto find = [&]<class Function>(Function*& function, const char* name) {
    void* address = nullptr;
    get_address(name, &address, kInterfaceVersion, CU_GET_PROC_ADDRESS_DEFAULT, nullptr);
    if (address == nullptr) fail("the CUDA driver has no {}; CUDA 12 or later is needed", name);
    function = reinterpret_cast<Function*>(address);
  };
  Driver api{};
#define MASKFORGE_FIND(name) find(api.name, #name);
  MASKFORGE_DRIVER_FUNCTIONS(MASKFORGE_FIND)
#undef MASKFORGE_FIND
  find(api.cuStreamGetCaptureInfo, "cuStreamGetCaptureInfo");

  start(api);
  api.cuDriverGetVersion(&api.version);
  return api;
}

}  // namespace

Driver open_driver() {
  try {
    return load_driver();
  } catch (const NoGpu&) {
    throw;
  } catch (const Error& error) {
    if (gpus_are_hidden()) throw NoGpu(error.what());
    fail("{}; repair the driver, or ask for the device cpu", error.what());
  }
}

int driver_version() {
  try {
    return driver().version;
  } catch (const Error&) {
    return 0;
  }
}

std::string describe(CUresult result) { return describe(driver(), result); }

}  // namespace maskforge::cuda
