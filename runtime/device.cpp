#include "runtime/device.h"

#include <charconv>

#include "base/hash.h"
#include "generator/source_digest.h"
#include "runtime/cpu/device.h"
#include "runtime/cpu/llvm.h"
#include "runtime/os/log.h"

#if MASKFORGE_HAS_CUDA
#include "runtime/cuda/device.h"
#include "runtime/cuda/driver.h"
#include "runtime/cuda/nvrtc.h"
#endif

namespace maskforge {
namespace {

#if MASKFORGE_HAS_CUDA

std::shared_ptr<Device> open_gpu(std::optional<int> ordinal) { return cuda::open_device(ordinal); }
const Compiler& gpu_compiler() { return cuda::nvrtc(); }

// A GPU that is there but unfit, or whose driver is broken, is an error and not a reason to take
// the CPU, since the caller's buffers may be on it.
int gpu_count() {
  try {
    return cuda::device_count();
  } catch (const cuda::NoGpu& error) {
    log_line("using the CPU: {}", error.what());
    return 0;
  }
}

#else

[[noreturn]] void left_out() {
  fail("this build has no GPU back end; build maskforge where the CUDA Toolkit is installed");
}

std::shared_ptr<Device> open_gpu(std::optional<int> /*ordinal*/) { left_out(); }
const Compiler& gpu_compiler() { left_out(); }
int gpu_count() { return 0; }

#endif

}  // namespace

std::string Compiler::binary_key(const std::string& source, const std::string& arch) const {
  return maskforge::binary_key(source, arch, identity());
}

std::string binary_key(const std::string& source, const std::string& arch,
                       const std::string& compiler) {
  return hash_parts({SourceDigest::embedded().of(source), compiler, arch});
}

const Compiler& compiler_for(const Target& target) {
  return target.is_cpu() ? cpu::llvm() : gpu_compiler();
}

std::vector<std::string> local_devices() {
  std::vector<std::string> specs(gpu_count());
  for (std::size_t i = 0; i < specs.size(); ++i) specs[i] = fmt::format("cuda:{}", i);
  if (specs.empty()) specs.emplace_back("cpu");
  return specs;
}

std::shared_ptr<Device> open_device(std::string_view spec) {
  if (spec.empty()) spec = gpu_count() > 0 ? "cuda" : "cpu";
  if (spec == "cpu") return cpu::open_device();
  if (spec == "cuda") return open_gpu(std::nullopt);
  constexpr std::string_view kPrefix = "cuda:";
  if (spec.starts_with(kPrefix)) {
    int ordinal = -1;
    const char* const end = spec.data() + spec.size();
    if (std::from_chars(spec.data() + kPrefix.size(), end, ordinal).ptr == end && ordinal >= 0) {
      return open_gpu(ordinal);
    }
  }
  refuse("unknown device {}; use cpu, cuda or cuda:N", excerpt(spec));
}

}  // namespace maskforge
