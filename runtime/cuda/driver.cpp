#include "runtime/cuda/driver.h"

#include <array>

#include "runtime/shared_library.h"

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

Driver load_driver() {
  const SharedLibrary library("the CUDA driver", std::array{std::string("libcuda.so.1")},
                              "this needs an NVIDIA GPU and its driver");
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

  const CUresult result = api.cuInit(0);
  if (result != CUDA_SUCCESS) fail("the CUDA driver did not start: {}", describe(api, result));
  api.cuDriverGetVersion(&api.version);
  return api;
}

}  // namespace

const Driver& driver() {
  static const Driver kDriver = load_driver();
  return kDriver;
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
