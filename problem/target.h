#pragma once

#include "problem/basics.h"

namespace maskforge {

// What the generator knows of a device, and what keys its winners.
struct Target {
  std::string arch;      // as the compiler names it: sm_80, sm_90a
  std::string device;    // the product's name; empty for a device that is not present
  int processors = 0;    // SMs
  int shared_bytes = 0;  // that one CTA may have

  // Major and minor version as one number, 90 for sm_90a.
  int capability() const;

  bool operator==(const Target&) const = default;
};

std::string cuda_arch(int capability);

// A typical device of an architecture.
Target generic_target(std::string_view arch);

}  // namespace maskforge
