#pragma once

#include "base/basics.h"

namespace maskforge {

constexpr int kMaxThreads = 1024;  // of one launch on a CPU

// What kernels may use on a device. Families ask for these, and never compare architectures.
enum class Feature {
  mma,  // mma.sync in f16, bf16 and tf32, with cp.async
  fp8,
  clusters,
  dependent_launch,
  tma,
  wgmma,  // with setmaxnreg
};

// What the generator knows of a device, and what keys its winners.
struct Target {
  std::string arch;      // as the compiler names it: sm_80, sm_90a, x86-64-v3
  std::string device;    // the product's name; empty for a device that is not present
  int processors = 0;    // SMs, or the cores that the process may use
  int shared_bytes = 0;  // that one CTA may have, or the size of one core's L2 cache

  bool is_cpu() const { return !arch.starts_with("sm_"); }

  // Major and minor version as one number, 90 for sm_90a.
  int capability() const;
  bool has(Feature feature) const;

  // For each of so many CTAs on an SM, and the reverse. CUDA keeps a KiB for each.
  int shared_bytes_each(int ctas) const { return (shared_bytes + 1024) / ctas - 1024; }
  int occupancy(int shared_bytes_of_cta) const {
    return (shared_bytes + 1024) / (shared_bytes_of_cta + 1024);
  }

  bool operator==(const Target&) const = default;
};

std::string cuda_arch(int capability);

// What a CPU architecture's code may use. The name stands for the whole set of features.
struct CpuArchitecture {
  std::string_view name;
  int vector_bytes;
  int vector_registers;
  bool converts_f16;
  bool masks_loads = false;  // of any element, in one instruction
};

const CpuArchitecture& cpu_architecture(std::string_view arch);

// A typical device of an architecture.
Target generic_target(std::string_view arch);

}  // namespace maskforge
