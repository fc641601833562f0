#include "problem/target.h"

#include <array>
#include <cstdlib>

namespace maskforge {
namespace {

struct Architecture {
  int capability;
  int processors;
  int shared_kib;
};

constexpr std::array<Architecture, 10> kArchitectures{{{75, 40, 64},
                                                       {80, 108, 163},
                                                       {86, 72, 99},
                                                       {87, 16, 163},
                                                       {89, 128, 99},
                                                       {90, 132, 227},
                                                       {100, 148, 227},
                                                       {103, 148, 227},
                                                       {120, 170, 99},
                                                       {121, 48, 99}}};

}  // namespace

int Target::capability() const {
  return arch.starts_with("sm_") ? static_cast<int>(std::strtol(&arch[3], nullptr, 10)) : 0;
}

// Every Hopper device has wgmma, but only the target with the suffix may use it.
std::string cuda_arch(int capability) {
  return fmt::format("sm_{}{}", capability, capability == 90 ? "a" : "");
}

Target generic_target(std::string_view arch) {
  std::string known;
  for (const Architecture& entry : kArchitectures) {
    const std::string name = cuda_arch(entry.capability);
    if (arch == name || arch == fmt::format("sm_{}", entry.capability)) {
      return {name, "", entry.processors, entry.shared_kib * 1024};
    }
    known += (known.empty() ? "" : ", ") + name;
  }
  refuse("unknown architecture {}; use one of {}", excerpt(arch), known);
}

}  // namespace maskforge
