#include "problem/ops/linear_parameters.h"

#include "base/dtype.h"
#include "problem/weights/quantized.h"

namespace maskforge {
namespace {

void check_grouping(const LinearParameters& options) {
  if (!options.gated && options.experts == 0) return;
  const char* const subject = options.experts > 0 ? "experts" : "a gated layer";
  if (options.live) refuse("{} cannot be live", subject);
  if (options.experts > 0 && options.residual) refuse("experts cannot have a residual");
  if (options.fp8_output) refuse("{} cannot have FP8 output", subject);
  if (options.experts > 0 && (options.norm != Norm::none || options.rotates()))
    refuse("experts cannot have a norm or RoPE");
}

void check_convolution(const LinearParameters& options) {
  if (options.convolves() &&
      (options.parts() > 1 || options.experts > 0 || options.rotates() ||
       options.norm != Norm::none || options.quantization != Quantization::none))
    refuse("a convolution fuses only a bias, an activation and a residual, on plain weights");
}

void check_norm(const LinearParameters& options, Shape shape) {
  if (options.norm == Norm::none) {
    if (options.norm_after) refuse("norm_after needs a norm: rms or layer");
    if (options.norm_deferred) refuse("norm_deferred needs a norm: rms or layer");
    return;
  }
  if (options.norm_after ? options.fp8_output : options.quantization == Quantization::fp8)
    refuse("a norm does not apply to {} in FP8", options.norm_after ? "Y" : "X");
  const i64 length = options.norm_after ? shape.rows : shape.cols;
  if (options.takes_norm() && length > kMaxNormLength)
    refuse("a norm takes up to {} values, not {}", kMaxNormLength, length);
}

void check_deferred_norms(const LinearParameters& options) {
  if (!options.norm_deferred && options.next_norm == Norm::none) return;
  if (options.live || options.experts > 0 || options.convolves())
    refuse("next_norm and norm_deferred apply to linear and gated layers that are not live");
  // Before it is scaled, a row may lie outside the range of f16. The statistics are f32.
  if (options.dtype != DType::bf16 && options.dtype != DType::f32) {
    refuse("a deferred norm needs bf16 or f32, not {}; use a norm that is not deferred",
           name_of(options.dtype));
  }
  if (options.norm_after) refuse("norm_after goes with neither next_norm nor norm_deferred");
  if (options.next_norm != Norm::none && (options.rotates() || options.fp8_output))
    refuse("next_norm goes with neither RoPE nor FP8 output");
  if (options.deferred_norm() == Norm::layer && !options.bias)
    refuse("a deferred LayerNorm needs a bias, which takes W times its weight and its bias");
}

void check_rope(const LinearParameters& options, Shape shape) {
  if (!options.rotates() && options.rope_key_heads == 0 && !options.qk_norm) return;
  if (!options.rotates() || options.rope_key_heads == 0)
    refuse("RoPE needs both rope_heads and rope_key_heads");
  if (options.fp8_output) refuse("RoPE does not apply to Y in FP8");
  if (shape.rows % (2 * i64{options.all_heads()}) != 0 ||
      shape.rows / options.all_heads() > kMaxRopeHeadSize) {
    refuse("RoPE: {} outputs are not {} + 2 x {} heads of an even size up to {}", shape.rows,
           options.rope_heads, options.rope_key_heads, kMaxRopeHeadSize);
  }
}

void check_quantization(const LinearParameters& options) {
  const std::string kind = name_of(options.quantization);
  if (!is_integer(options.quantization)) {
    if (options.group != 0 || options.zero_points)
      refuse("a group and zero points apply to int8 and int4 weights, not to {}", kind);
  } else if (options.group < 8 || options.group % 8 != 0) {
    refuse("the group is {}, but must be a multiple of 8 from 8 to {}", options.group,
           kMaxDimension);
  }
  if (options.fp8_output && options.quantization != Quantization::fp8)
    refuse("FP8 output needs the quantization fp8, not {}", kind);
  if (options.fp8_output && options.residual) refuse("FP8 output cannot have a residual");
  if (options.quantization == Quantization::none) return;
  if (options.live) refuse("a live layer cannot be quantized");
  if (options.dtype == DType::f64 || options.tf32)
    refuse("{} weights go with f16, bf16 or f32, not {}", kind, options.tf32 ? "tf32" : "f64");
}

}  // namespace

void LinearParameters::check(const Mask& mask) const {
  check_fields(*this);
  // A small matrix may sit in one ragged block, but the padding must not take the memory.
  constexpr i64 kLargestPaddedSide = 4096;
  const Shape shape = mask.shape();
  const Shape block = mask.block();
  if (block.rows > std::max(2 * shape.rows, kLargestPaddedSide) ||
      block.cols > std::max(2 * shape.cols, kLargestPaddedSide)) {
    refuse("blocks of {} are far larger than the {} matrix; use a smaller block", to_string(block),
           to_string(shape));
  }
  if (tf32 && dtype != DType::f32)
    refuse("tf32 applies to the type f32, not to {}", name_of(dtype));
  if (live &&
      (activation != Activation::none || residual || norm != Norm::none || rotates() || chained)) {
    refuse(
        "a live layer fuses only a bias; leave out the activation, residual, norm, RoPE and "
        "chaining");
  }
  if (f32_gradient && !((live || experts > 0) && size_of(dtype) == 2)) {
    refuse("an f32 gradient applies to live layers in f16 or bf16, and to such experts");
  }
  if (promises_zeros() && (live || experts > 0 || convolves()))
    refuse("two_of_four and nonzero_percent apply to linear and gated layers that are not live");
  check_convolution(*this);
  check_grouping(*this);
  check_norm(*this, shape);
  check_deferred_norms(*this);
  check_rope(*this, shape);
  check_quantization(*this);
}

}  // namespace maskforge
