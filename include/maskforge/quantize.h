// Quantizers for weights and activations. They work in host memory.
#pragma once

#include <cstdint>
#include <vector>

#include "maskforge/export.h"
#include "maskforge/linear.h"

namespace maskforge {

// Weights as codes and scales, all row-major.
//
// An integer weight is (code - zero point) * scale, with the scale and the product each rounded to
// the layer's type. Codes are unsigned. Scales and zero points are {N, ceil(K / group)}, and
// without zero points they are all 8 for int4, and 128 for int8.
//
// An FP8 weight is its e4m3 code times its block's scale. With dense codes the scales are {block
// rows, block columns}, and otherwise there is one for each stored block.
struct QuantizedValues {
  Quantization quantization = Quantization::none;
  int group = 0;                         // of integers
  std::vector<std::int64_t> shape = {};  // of the codes: dense or BSR, as that of Values
  std::vector<std::uint8_t> codes = {};  // a byte each, for int4 too
  std::vector<float> scales = {};
  std::vector<std::uint8_t> zero_points = {};
};

// For a layer with these options, by rounding to nearest. No weight is clipped, and those outside
// the mask do not count. The codes have the values' shape.
MASKFORGE_API QuantizedValues quantize(const Mask& mask, const Values& values,
                                       const LinearOptions& options);

// What a layer of that type multiplies by, in the codes' shape, and zero outside the mask.
MASKFORGE_API std::vector<float> dequantize(const Mask& mask, const QuantizedValues& values,
                                            DType dtype);

// An FP8 layer's X or Y.
struct Fp8Activations {
  Shape shape = {};                      // {batch, columns}
  std::vector<std::uint8_t> codes = {};  // e4m3
  std::vector<float> scales = {};        // {ceil(columns / 128), batch}
};

// Of a matrix {batch, columns}. A scale is the largest size among its 128 values over 448, or 1 if
// they are all zero.
MASKFORGE_API Fp8Activations quantize_activations(const Values& values);
MASKFORGE_API std::vector<float> dequantize(const Fp8Activations& activations);

}  // namespace maskforge
