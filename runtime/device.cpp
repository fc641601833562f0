#include "runtime/device.h"

#include <charconv>

#include "problem/hash.h"
#include "runtime/cuda/device.h"
#include "templates/embedded.h"

namespace maskforge {

std::string Compiler::binary_key(const std::string& source, const std::string& arch) const {
  return hash_parts({source, templates_hash(), identity(), arch});
}

std::shared_ptr<Device> open_device(std::string_view spec) {
  if (spec.empty() || spec == "cuda") return cuda::open_device(std::nullopt);
  if (spec == "cpu") refuse("this build has no CPU back end; use a CUDA device");
  constexpr std::string_view kPrefix = "cuda:";
  if (spec.starts_with(kPrefix)) {
    int ordinal = -1;
    const char* const end = spec.data() + spec.size();
    if (std::from_chars(spec.data() + kPrefix.size(), end, ordinal).ptr == end && ordinal >= 0) {
      return cuda::open_device(ordinal);
    }
  }
  refuse("unknown device {}; use cuda or cuda:N", excerpt(spec));
}

}  // namespace maskforge
