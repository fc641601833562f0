// The rough speeds from which the families estimate their times. Estimates are only compared with
// each other, so one device's figures, an H200's, serve for all.
#pragma once

#include <cmath>

namespace maskforge::rates {

constexpr double kClocksPerUs = 1750;
constexpr double kLaunchUs = 1.7;
constexpr double kMemoryLatencyClocks = 1200;
constexpr double kTmaRowClocks = 1.4;
constexpr double kMemoryBytesPerUs = 3.55e6;

// Of one SM in one clock.
constexpr double kL2Bytes = 38;
constexpr double kSharedBytes = 128;
constexpr double kWgmmaFlop = 4096;
constexpr double kMmaFlop = 2600;
constexpr double kFmaFlop = 256;

// Two limits that overlap well, but not perfectly.
inline double overlapped(double a, double b) { return std::cbrt(a * a * a + b * b * b); }

}  // namespace maskforge::rates
