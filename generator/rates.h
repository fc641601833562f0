// The rough speeds from which the families estimate their times. Estimates are only compared with
// each other, so one device's figures, an H100's, serve for all.
#pragma once

#include <cmath>

#include "generator/linear_family.h"
#include "problem/mask_ops.h"

namespace maskforge::rates {

constexpr double kClocksPerUs = 1750;
constexpr double kLaunchUs = 2.2;
constexpr double kMemoryLatencyClocks = 1100;
constexpr double kTmaRowClocks = 1.4;
constexpr double kMemoryBytesPerUs = 2.9e6;

// Of one SM in one clock.
constexpr double kL2Bytes = 38;
constexpr double kSharedBytes = 128;
constexpr double kWgmmaFlop = 4096;
constexpr double kMmaFlop = 2600;
constexpr double kFmaFlop = 256;

// The time to move every operand to or from device memory once.
inline double memory_us(const LinearProblem& problem) {
  const i64 added = stored_values(problem.mask) - stored_values(problem.operation.mask());
  return (problem.operation.bytes(problem.batch) +
          static_cast<double>(added * problem.element_bytes())) /
         kMemoryBytesPerUs;
}

// Two limits that overlap well, but not perfectly.
inline double overlapped(double a, double b) { return std::cbrt(a * a * a + b * b * b); }

}  // namespace maskforge::rates
