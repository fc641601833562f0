#pragma once

#include <array>

#include "problem/basics.h"

namespace maskforge {

constexpr int kMaxCallSlots = 12;

// The operands of one launch. Each operation says what its slots mean.
struct Call {
  std::array<const void*, kMaxCallSlots> buffers{};
  std::array<i64, kMaxCallSlots> scalars{};
  void* workspace = nullptr;
  bool chained = false;  // may begin before the kernel ahead of it has ended
};

}  // namespace maskforge
