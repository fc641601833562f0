#include "problem/ops/linear_parameters.h"

#include "base/dtype.h"
#include "problem/weights/quantized.h"

namespace maskforge {
namespace {

void check_gate_and_experts(const LinearParameters& options) {
  if (!options.gated && options.experts == 0) return;
  const char* const unwanted = options.residual                             ? "have a residual"
                               : options.live                               ? "be live"
                               : options.quantization != Quantization::none ? "be quantized"
                                                                            : nullptr;
  if (unwanted != nullptr)
    refuse("{} cannot {}", options.experts > 0 ? "experts" : "a gated layer", unwanted);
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
  if (live && (activation != Activation::none || residual)) {
    refuse("a live layer fuses only a bias; leave out the activation and the residual");
  }
  if (f32_gradient && !((live || experts > 0) && size_of(dtype) == 2)) {
    refuse("an f32 gradient applies to live layers in f16 or bf16, and to such experts");
  }
  check_gate_and_experts(*this);
  check_quantization(*this);
}

}  // namespace maskforge
