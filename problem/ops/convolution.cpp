#include "problem/ops/convolution.h"

#include "base/limits.h"

namespace maskforge {
namespace {

// Both products have these two first.
enum { kTokens, kSourceStride };

// The side of the outputs of the images that are tuned for by default.
constexpr i64 kTypicalSide = 16;

WindowAxis y_axis(const Convolution& options) {
  return {options.kernel_height, options.stride_height, options.dilation_height,
          options.padding_height};
}

WindowAxis x_axis(const Convolution& options) {
  return {options.kernel_width, options.stride_width, options.dilation_width,
          options.padding_width};
}

WindowAxis reversed(const WindowAxis& axis) {
  return {axis.taps, 1, axis.dilation, axis.reach() - axis.padding, axis.stride};
}

i64 outputs_along(const WindowAxis& axis, i64 inputs) {
  const i64 room = inputs + 2 * i64{axis.padding} - axis.reach();
  return room > 0 ? ceil_div(room, axis.stride) : 0;
}

i64 tuned_side(const WindowAxis& axis, int given) {
  if (given > 0) return given;
  return std::max<i64>(1, (kTypicalSide - 1) * axis.stride + axis.reach() + 1 - 2 * axis.padding);
}

void check_fit(const Convolution& options, const Mask& mask) {
  const Shape kernel{options.kernel_height, options.kernel_width};
  for (const WindowAxis& axis : {y_axis(options), x_axis(options)}) {
    if (i64{axis.taps} * axis.dilation > kMaxDimension)
      refuse("the kernel of {} with its dilation spans over {}", to_string(kernel), kMaxDimension);
  }
  const i64 taps = kernel.rows * kernel.cols;
  const i64 width = mask.block().cols;
  const i64 cols = mask.shape().cols;
  const i64 channels = options.channels > 0 ? options.channels : cols / taps;
  if (cols % taps == 0 && cols / taps == round_up(channels, width)) return;
  refuse(
      "the mask is {} in blocks of {}, which does not fit a kernel of {}{}; it needs the columns "
      "of {} taps, each with its channels filled up to whole blocks",
      to_string(mask.shape()), to_string(mask.block()), to_string(kernel),
      options.channels > 0 ? fmt::format(" on {} channels", options.channels) : "", taps);
}

i64 reciprocal(i64 divisor) { return static_cast<i64>((u64{1} << 63) / divisor + 1); }

}  // namespace

ConvWindow::ConvWindow(const Convolution& options, const Mask& mask, bool transposed)
    : y(y_axis(options)), x(x_axis(options)), options_(options), transposed_(transposed) {
  check_fit(options, mask);
  tuned_input_ = {tuned_side(y, options.image_height), tuned_side(x, options.image_width)};
  pitch = mask.shape().cols / taps();
  channels = options.channels > 0 ? options.channels : pitch;
  if (transposed) {
    y = reversed(y);
    x = reversed(x);
    channels = mask.shape().rows;
    pitch = round_up(channels, mask.block().rows);
  }
  tuned_tokens_ = tuned(1).token_pixels();
}

Images ConvWindow::images(i64 count, Shape input) const {
  if (std::min(input.rows, input.cols) < 1 || std::max(input.rows, input.cols) > kMaxBatch)
    refuse("the images are {}, but their sides must be from 1 to {}", to_string(input), kMaxBatch);
  const Shape output{outputs_along(y_axis(options_), input.rows),
                     outputs_along(x_axis(options_), input.cols)};
  if (output.rows == 0 || output.cols == 0) {
    refuse("images of {} with a padding of {} are smaller than the kernel, which spans {}",
           to_string(input), to_string(Shape{options_.padding_height, options_.padding_width}),
           to_string(Shape{y.reach() + 1, x.reach() + 1}));
  }
  for (const Shape size : {input, output}) {
    if (size.rows * size.cols > kMaxBatch / std::max<i64>(1, count))
      refuse("{} images of {} have over {} pixels", count, to_string(size), kMaxBatch);
  }
  return transposed_ ? Images{count, output, input} : Images{count, input, output};
}

void ConvWindow::set_scalars(const Images& images, Call& call) const {
  auto& scalars = call.scalars;
  const Shape input = transposed_ ? images.tokens : images.source;
  scalars[kTokens] = images.token_pixels();
  scalars[kImages] = images.count;
  scalars[kHeight] = input.rows;
  scalars[kWidth] = input.cols;
  scalars[kSourceHeight] = images.source.rows;
  scalars[kSourceWidth] = images.source.cols;
  scalars[kSourceRowStride] = images.source.cols * scalars[kSourceStride];
  scalars[kSourceImageStride] = images.source.rows * scalars[kSourceRowStride];
  scalars[kTokenHeight] = images.tokens.rows;
  scalars[kTokenWidth] = images.tokens.cols;
  scalars[kHeightReciprocal] = reciprocal(images.tokens.rows);
  scalars[kWidthReciprocal] = reciprocal(images.tokens.cols);
}

Images ConvWindow::check_call(Call& call, const OperandChecks& check) const {
  const i64 width = call.scalars[kWidth];
  if (width == kUnset) refuse("{}: the width of the images must be given", check.verb);
  const i64 height = call.scalars[kHeight];
  const Images own =
      images(check.batch(call.scalars[kImages]), {height == kUnset ? 1 : height, width});
  set_scalars(own, call);
  return own;
}

void ConvWindow::add_operands(std::vector<Operand>& operands) {
  std::ranges::find(operands, "batch", &Operand::name)->slot = kImages;
  operands.push_back({"height", Operand::optional_scalar, kHeight});
  operands.push_back({"width", Operand::optional_scalar, kWidth});
}

std::optional<ConvWindow> window_of(const Convolution& options, const Mask& mask, bool transposed) {
  if (!options.convolves()) return std::nullopt;
  return ConvWindow(options, mask, transposed);
}

// The plain transpose has the block rows of one tap after those of the other. They go side by side.
Transposed transposed_taps(const Convolution& options, const Mask& mask) {
  const ConvWindow window(options, mask, false);
  const Transposed plain = transposed(mask);
  const i64 rows = window.pitch / mask.block().cols;
  const i64 cols = mask.grid().rows;
  std::vector<i64> row_start{0};
  std::vector<i32> columns;
  std::vector<i32> block_index;
  for (i64 row = 0; row < rows; ++row) {
    for (i64 tap = 0; tap < window.taps(); ++tap) {
      const i64 from = (window.taps() - 1 - tap) * rows + row;
      i64 index = plain.mask.row_start()[from];
      for (const i64 col : plain.mask.columns(from)) {
        columns.push_back(static_cast<i32>(tap * cols + col));
        block_index.push_back(plain.block_index[index++]);
      }
    }
    row_start.push_back(std::ssize(columns));
  }
  const Shape shape{window.channels, window.taps() * cols * mask.block().rows};
  return {{shape, plain.mask.block(), std::move(row_start), std::move(columns)},
          std::move(block_index)};
}

}  // namespace maskforge
