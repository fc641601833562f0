#pragma once

#include <cstdint>

namespace maskforge {

enum class DType { f16, bf16, f32, f64 };

enum class Activation { none, relu, gelu, gelu_tanh, silu };

// How a layer holds its weights. With fp8 (e4m3), X is FP8 too.
enum class Quantization { none, fp8, int8, int4 };

// For a weight, rows are outputs and columns are inputs, as in torch.nn.Linear.
struct Shape {
  std::int64_t rows = 0;
  std::int64_t cols = 0;

  bool operator==(const Shape&) const = default;
};

}  // namespace maskforge
