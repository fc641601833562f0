// A convolution's rows of X, as its kernels find them; see templates/common/window.cuh.
#pragma once

#include "simulator/kernel.h"
#include "templates/common/config.cuh"

namespace maskforge::test {

class SimulatedWindow {
 public:
  // `member` is that of the config.
  SimulatedWindow(const SimulatedKernel& kernel, const std::string& member);

  bool exists() const { return window_.exists(); }
  // Through the pointer `x`, in a column of W.
  double gather(i64 token, i64 col) const;
  // The first `tokens` rows of a box, as TMA walks the map in im2col mode.
  std::vector<double> load_box(const std::string& name, i64 token, i64 tokens, i64 col) const;

 private:
  struct Position {
    i64 image, y, x;
  };

  Position corner_of(i64 token) const;
  Position tap_of(i64 col) const;

  const SimulatedKernel& kernel_;
  kernels::ConvWindow window_;
  Shape source_;
  Shape tokens_;
  u64 height_reciprocal_ = 0;
  u64 width_reciprocal_ = 0;
};

}  // namespace maskforge::test
