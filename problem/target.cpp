#include "problem/target.h"

#include <array>
#include <cstdlib>
#include <limits>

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

constexpr std::array<CpuArchitecture, 5> kCpuArchitectures{{{"x86-64", 16, 16, false},
                                                            {"x86-64-v2", 16, 16, false},
                                                            {"x86-64-v3", 32, 16, true},
                                                            {"x86-64-v4", 64, 32, true, true},
                                                            {"aarch64", 16, 32, true}}};

// The first and the last capability that has a feature.
std::pair<int, int> capabilities_with(Feature feature) {
  constexpr int kAny = std::numeric_limits<int>::max();
  switch (feature) {
    case Feature::mma:
      return {80, kAny};
    case Feature::fp8:
      return {89, kAny};
    case Feature::clusters:
    case Feature::dependent_launch:
      return {90, kAny};
    case Feature::tma:  // later devices have one too, which no kernel uses
    case Feature::wgmma:
      return {90, 90};
  }
  fail("{} is no feature", static_cast<int>(feature));
}

}  // namespace

const CpuArchitecture& cpu_architecture(std::string_view arch) {
  for (const CpuArchitecture& entry : kCpuArchitectures) {
    if (arch == entry.name) return entry;
  }
  fail("{} is no CPU architecture", excerpt(arch));
}

int Target::capability() const {
  return arch.starts_with("sm_") ? static_cast<int>(std::strtol(&arch[3], nullptr, 10)) : 0;
}

// A CPU converts FP8 in software.
bool Target::has(Feature feature) const {
  if (is_cpu()) return feature == Feature::fp8;
  const auto [first, last] = capabilities_with(feature);
  return capability() >= first && capability() <= last;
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
  for (const CpuArchitecture& entry : kCpuArchitectures) {
    if (arch == entry.name) return {std::string(arch), "", 4, 1 << 20};
    known += fmt::format(", {}", entry.name);
  }
  refuse("unknown architecture {}; use one of {}", excerpt(arch), known);
}

}  // namespace maskforge
