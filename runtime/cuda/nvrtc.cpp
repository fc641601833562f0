#include "runtime/cuda/nvrtc.h"

#include <dlfcn.h>
#include <nvrtc.h>

#include "runtime/cuda/toolkit.h"
#include "templates/embedded.h"

namespace maskforge::cuda {
namespace {

// clang-format off
#define MASKFORGE_NVRTC_FUNCTIONS(F)                                                              \
  F(nvrtcCompileProgram) F(nvrtcCreateProgram) F(nvrtcDestroyProgram) F(nvrtcGetCUBIN)            \
  F(nvrtcGetCUBINSize) F(nvrtcGetErrorString) F(nvrtcGetProgramLog) F(nvrtcGetProgramLogSize)     \
  F(nvrtcGetNumSupportedArchs) F(nvrtcGetSupportedArchs) F(nvrtcVersion)
// clang-format on

struct Api {
#define MASKFORGE_DECLARE(name) decltype(&::name) name;  // NOLINT(bugprone-macro-parentheses)
  MASKFORGE_NVRTC_FUNCTIONS(MASKFORGE_DECLARE)
#undef MASKFORGE_DECLARE
  int major = 0;
  int minor = 0;

  std::string builtins() const { return fmt::format("libnvrtc-builtins.so.{}.{}", major, minor); }

  void check(nvrtcResult result, const char* call) const {
    if (result != NVRTC_SUCCESS) fail("{} failed: {}", call, nvrtcGetErrorString(result));
  }
};

Api load_api() {
  const SharedLibrary library = open_toolkit_library("NVRTC", "libnvrtc.so", "MASKFORGE_NVRTC");
  Api api{};
#define MASKFORGE_FIND(name) library.find(api.name, #name);
  MASKFORGE_NVRTC_FUNCTIONS(MASKFORGE_FIND)
#undef MASKFORGE_FIND
  api.check(api.nvrtcVersion(&api.major, &api.minor), "nvrtcVersion");
  if (api.major < 12) fail("NVRTC {}.{} is too old; 12 or later is needed", api.major, api.minor);
  // NVRTC opens its builtins by name, which fails off the loader's path unless they are loaded.
  const auto folder = file_holding(reinterpret_cast<void*>(api.nvrtcVersion)).parent_path();
  ::dlopen((folder / api.builtins()).c_str(), RTLD_NOW | RTLD_LOCAL);
  return api;
}

const Api& api() {
  static const Api kApi = load_api();
  return kApi;
}

struct DestroyProgram {
  void operator()(nvrtcProgram handle) const noexcept { api().nvrtcDestroyProgram(&handle); }
};
using ProgramHandle = std::unique_ptr<std::remove_pointer_t<nvrtcProgram>, DestroyProgram>;

ProgramHandle create_program(const std::string& source) {
  std::vector<const char*> names;
  std::vector<const char*> texts;
  for (const EmbeddedFile& file : embedded_templates()) {
    names.push_back(file.name);
    texts.push_back(file.text);
  }
  nvrtcProgram handle = nullptr;
  api().check(api().nvrtcCreateProgram(&handle, source.c_str(), "kernel.cu",
                                       static_cast<int>(names.size()), texts.data(), names.data()),
              "nvrtcCreateProgram");
  return ProgramHandle(handle);
}

std::string log_of(nvrtcProgram program) {
  std::size_t size = 0;
  api().check(api().nvrtcGetProgramLogSize(program, &size), "nvrtcGetProgramLogSize");
  std::vector<char> log(size + 1);
  api().check(api().nvrtcGetProgramLog(program, log.data()), "nvrtcGetProgramLog");
  return log.data();
}

// A cubin also runs on the later devices of its major version, as sm_100's does on sm_103.
std::string nearest_known(const std::string& arch) {
  int count = 0;
  api().check(api().nvrtcGetNumSupportedArchs(&count), "nvrtcGetNumSupportedArchs");
  std::vector<int> known(count);
  api().check(api().nvrtcGetSupportedArchs(known.data()), "nvrtcGetSupportedArchs");
  const int wanted = Target{arch}.capability();
  if (std::ranges::count(known, wanted) > 0) return arch;
  // Only the first of a major version: sm_87's and sm_101's cubins run on those devices alone.
  const int first = wanted / 10 * 10;
  if (std::ranges::count(known, first) > 0) return fmt::format("sm_{}", first);
  fail("NVRTC {}.{} does not know {}; install a newer one, or set MASKFORGE_NVRTC to its path",
       api().major, api().minor, arch);
}

class Nvrtc final : public Compiler {
  static constexpr std::array kOptions{"-std=c++20", "-default-device"};

  std::string identity() const override {
    return fmt::format("NVRTC {}.{} {} {}", api().major, api().minor, kOptions[0], kOptions[1]);
  }

  Result compile(const KernelLaunch& kernel, const std::string& arch) const override {
    const std::string arch_option = "-arch=" + nearest_known(arch);
    std::vector<const char*> options{kOptions.begin(), kOptions.end()};
    options.insert(options.end(), {arch_option.c_str(), "-Xptxas=-v"});
    // From 12.9 NVRTC has a cache of its own, whose hits hide the assembler's report.
    if (api().major * 100 + api().minor >= 1209) options.push_back("--no-cache");

    const ProgramHandle program = create_program(kernel.source);
    const nvrtcResult status =
        api().nvrtcCompileProgram(program.get(), static_cast<int>(options.size()), options.data());
    Result result{.log = log_of(program.get())};
    if (status == NVRTC_ERROR_BUILTIN_OPERATION_FAILURE) {
      fail("NVRTC cannot load {}; put it beside libnvrtc.so", api().builtins());
    }
    if (status != NVRTC_SUCCESS) {
      fail("NVRTC {}.{} cannot compile for {}: {}", api().major, api().minor, arch, result.log);
    }
    std::size_t size = 0;
    api().check(api().nvrtcGetCUBINSize(program.get(), &size), "nvrtcGetCUBINSize");
    result.code.resize(size);
    api().check(api().nvrtcGetCUBIN(program.get(), reinterpret_cast<char*>(result.code.data())),
                "nvrtcGetCUBIN");
    return result;
  }
};

}  // namespace

const Compiler& nvrtc() {
  static const Nvrtc kCompiler;
  return kCompiler;
}

}  // namespace maskforge::cuda
