#pragma once

#include <cstdint>

namespace maskforge {

enum class DType { f16, bf16, f32, f64 };

enum class Activation { none, relu, gelu, gelu_tanh, silu };

// For a weight, rows are outputs and columns are inputs, as in torch.nn.Linear.
struct Shape {
  std::int64_t rows = 0;
  std::int64_t cols = 0;

  bool operator==(const Shape&) const = default;
};

}  // namespace maskforge
