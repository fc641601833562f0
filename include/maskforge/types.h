#pragma once

#include <cstdint>

#include "maskforge/enums.h"

namespace maskforge {

// For a weight, rows are outputs and columns are inputs, as in torch.nn.Linear.
struct Shape {
  std::int64_t rows = 0;
  std::int64_t cols = 0;

  bool operator==(const Shape&) const = default;
};

// What the tuner minimizes. Each has winners of its own.
enum class Objective { time, energy };

}  // namespace maskforge
