// Where a convolution finds a token's row of X: in the pixels under the token's window. The window
// is compiled in, and the sizes of the images come with each launch.
#pragma once

#include "templates/common/element.cuh"

namespace kernels {

struct Images {
  i64 source_height;
  i64 source_width;
  i64 token_height;
  i64 token_width;
  i64 height_reciprocal;  // 2^63 / token_height + 1
  i64 width_reciprocal;
};

// A position in the upsampled source. It may lie in the padding.
struct Pixel {
  int image;
  int y;
  int x;
};

// A column of W: how far its tap is from the window's first, and its channel.
struct Tap {
  int y;
  int x;
  int channel;
};

// Exact below 2^31, and two multiplications where a division takes some twenty instructions.
INLINE u32 quotient(u32 number, i64 reciprocal) {
  return static_cast<u32>(__umul64hi(2 * number, reciprocal));
}

// Where the token's first tap lies.
template <ConvWindow W>
INLINE Pixel corner_of(const Images& images, u32 token) {
  const u32 line = quotient(token, images.width_reciprocal);
  const u32 image = quotient(line, images.height_reciprocal);
  const int y = line - image * static_cast<u32>(images.token_height);
  const int x = token - line * static_cast<u32>(images.token_width);
  return {static_cast<int>(image), y * W.y.stride - W.y.padding, x * W.x.stride - W.x.padding};
}

template <ConvWindow W>
INLINE Tap tap_of(u32 col) {
  const u32 tap = col / W.pitch;
  return {static_cast<int>(tap / W.x.taps * W.y.dilation),
          static_cast<int>(tap % W.x.taps * W.x.dilation), static_cast<int>(col % W.pitch)};
}

struct SourcePixel {
  u32 index;  // among those of all images
  bool exists;
};

template <int Upsampling>
INLINE bool lies_within(int position, i64 length) {
  const u32 own = position;
  if constexpr (Upsampling == 1) return own < static_cast<u32>(length);
  return position >= 0 && own % Upsampling == 0 && own / Upsampling < static_cast<u32>(length);
}

template <ConvWindow W>
INLINE SourcePixel pixel_under(const Images& images, const Pixel& corner, const Tap& tap) {
  const int y = corner.y + tap.y;
  const int x = corner.x + tap.x;
  const u32 line =
      corner.image * static_cast<u32>(images.source_height) + static_cast<u32>(y) / W.y.upsampling;
  return {line * static_cast<u32>(images.source_width) + static_cast<u32>(x) / W.x.upsampling,
          lies_within<W.y.upsampling>(y, images.source_height) &&
              lies_within<W.x.upsampling>(x, images.source_width)};
}

}  // namespace kernels
