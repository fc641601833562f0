// A burst of long kernels lowers a GPU's clock for a while. Problems take turns on the device, so
// another one's short kernels would then seem up to a quarter slower, and not all alike.
#pragma once

#include <algorithm>
#include <chrono>

namespace maskforge {

class Throttle {
 public:
  using Time = std::chrono::steady_clock::time_point;

  // A kernel that takes so long has just been replayed.
  void note(double kernel_us, Time now) {
    if (kernel_us < kLongUs) return;
    longest_us_ = std::max(kernel_us, now < end_ ? longest_us_ : 0);
    end_ = now + kRecovery;
  }

  // From when to time such a kernel. One about as long as those would lower the clock by itself.
  Time end_for(double kernel_us) const {
    return kFarLonger * kernel_us < longest_us_ ? end_ : Time{};
  }

 private:
  static constexpr double kLongUs = 80;
  static constexpr double kFarLonger = 3;
  static constexpr std::chrono::milliseconds kRecovery{100};

  double longest_us_ = 0;
  Time end_;
};

}  // namespace maskforge
