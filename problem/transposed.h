#pragma once

#include "maskforge/mask.h"
#include "problem/basics.h"

namespace maskforge {

struct Transposed {
  Mask mask;
  std::vector<i32> block_index;  // of each of its blocks among those of the mask that it came from
};

Transposed transposed(const Mask& mask);

}  // namespace maskforge
