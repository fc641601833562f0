// The choices that describe a layer. An enumerator's spelling is its name in flags, JSON and the
// database, and its number is that of the C API, so new ones go last. Device code includes this
// file too, so it includes nothing.
#pragma once

namespace maskforge {

enum class DType { f16, bf16, f32, f64 };

enum class Activation { none, relu, gelu, gelu_tanh, silu, relu2 };

// RMSNorm, or LayerNorm, over the values of one token.
enum class Norm { none, rms, layer };

// How a layer holds its weights. With fp8 (e4m3), X is FP8 too.
enum class Quantization { none, fp8, int8, int4 };

}  // namespace maskforge
