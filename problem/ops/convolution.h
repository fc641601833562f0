// A convolution is the linear product whose tokens are the output pixels of channels-last images.
// W has a run of columns for each tap, row by row of the kernel, and each run is filled up to whole
// blocks. A token's row of X is never stored: its runs are the pixels under the token's window.
#pragma once

#include <optional>

#include "problem/mask/transposed.h"
#include "problem/operands.h"
#include "problem/ops/linear_parameters.h"

namespace maskforge {

// A tap of the token at `t` reads the source at (t * stride + tap * dilation - padding) /
// upsampling. Where that is no whole number, or lies outside, it reads zero.
struct WindowAxis {
  int taps = 1;
  int stride = 1;
  int dilation = 1;
  int padding = 0;
  int upsampling = 1;

  int reach() const { return (taps - 1) * dilation; }  // from the first tap to the last
};

// The sizes of one call.
struct Images {
  i64 count;
  Shape source;  // height and width of the images that are read: X, or for dX, dY
  Shape tokens;

  i64 source_pixels() const { return count * source.rows * source.cols; }
  i64 token_pixels() const { return count * tokens.rows * tokens.cols; }
};

// How one product gathers its rows. That of dX is a convolution too: of dY, upsampled by the
// stride, with the taps in reverse.
class ConvWindow {
 public:
  // The slots of a Call, after the product's own. The caller gives the first three: the number of
  // images, and the size of the layer's input. The product's batch and the others follow from them.
  enum Scalar {
    kImages = 10,
    kHeight,
    kWidth,
    kSourceHeight,
    kSourceWidth,
    kSourceRowStride,
    kSourceImageStride,
    kTokenHeight,
    kTokenWidth,
    kHeightReciprocal,  // 2^63 / kTokenHeight + 1
    kWidthReciprocal,
  };

  // `mask` is the layer's, also for dX. Refuses one that does not fit.
  ConvWindow(const Convolution& options, const Mask& mask, bool transposed);

  i64 taps() const { return i64{y.taps} * x.taps; }
  // Refuses an input that is smaller than the kernel.
  Images images(i64 count, Shape input) const;
  // Those of a tuning point, which counts images of the size that the options name.
  Images tuned(i64 batch) const { return images(batch, tuned_input_); }
  i64 tuning_point(i64 tokens) const { return ceil_div(tokens, tuned_tokens_); }

  // These two need the stride of the source's pixels in the call.
  void set_scalars(const Images& images, Call& call) const;
  Images check_call(Call& call, const OperandChecks& check) const;
  // Has "batch" count images, and adds their size.
  static void add_operands(std::vector<Operand>& operands);

  WindowAxis y;
  WindowAxis x;
  i64 channels;  // of the source
  i64 pitch;     // the columns of W for each tap

 private:
  Convolution options_;
  bool transposed_;
  Shape tuned_input_;
  i64 tuned_tokens_;  // of one image
};

// None unless the options are a convolution's.
std::optional<ConvWindow> window_of(const Convolution& options, const Mask& mask, bool transposed);

// The W of dX: each tap's matrix is transposed, and the taps are reversed.
Transposed transposed_taps(const Convolution& options, const Mask& mask);

}  // namespace maskforge
