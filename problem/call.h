#pragma once

#include <array>

#include "base/basics.h"

namespace maskforge {

// The operands of one launch. Each operation says what its slots mean.
struct Call {
  std::array<const void*, 32> buffers{};
  std::array<i64, 64> scalars{};
  void* workspace = nullptr;
  bool chained = false;  // may begin before the kernel ahead of it has ended
};

}  // namespace maskforge
