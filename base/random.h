#pragma once

#include "base/basics.h"

namespace maskforge {

// SplitMix64. The standard library's distributions differ between platforms; these do not.
class Random {
 public:
  explicit Random(u64 seed) : state_(seed) {}

  u64 next() {
    u64 bits = state_ += 0x9e3779b97f4a7c15;
    bits = (bits ^ bits >> 30) * 0xbf58476d1ce4e5b9;
    bits = (bits ^ bits >> 27) * 0x94d049bb133111eb;
    return bits ^ bits >> 31;
  }

  // In [0, bound).
  i64 below(i64 bound) {
    __extension__ using Wide = unsigned __int128;
    return static_cast<i64>(Wide{next()} * static_cast<u64>(bound) >> 64);
  }

  // In [-1, 1).
  double symmetric() { return static_cast<double>(next() >> 11) * 0x1p-52 - 1; }

 private:
  u64 state_;
};

}  // namespace maskforge
