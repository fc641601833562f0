#pragma once

#include "base/basics.h"
#include "maskforge/mask.h"

namespace maskforge {

struct Transposed {
  Mask mask;
  std::vector<i32> block_index;  // of each of its blocks among those of the mask that it came from
};

Transposed transposed(const Mask& mask);

}  // namespace maskforge
