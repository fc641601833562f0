#include "generator/cuda/window.h"

#include "problem/ops/weight_gradient.h"

namespace maskforge {
namespace {

static_assert(int{WeightGradient::kX} == Linear::kX &&
              int{WeightGradient::kXStride} == Linear::kXStride);

kernels::WindowAxis kernel_axis(const WindowAxis& axis) {
  return {axis.taps, axis.stride, axis.dilation, axis.padding, axis.upsampling};
}

int lower_corner(const WindowAxis& axis) { return -axis.padding; }
int upper_corner(const WindowAxis& axis) { return axis.padding - axis.reach(); }

// In a map of two spatial dimensions, corners and offsets have 8 bits.
bool suits_im2col(const WindowAxis& axis) {
  const auto fits = [](int corner) { return corner >= -128 && corner <= 127; };
  return axis.upsampling == 1 && axis.stride <= 8 && axis.reach() <= 255 &&
         fits(lower_corner(axis)) && fits(upper_corner(axis));
}

}  // namespace

kernels::ConvWindow kernel_window(const std::optional<ConvWindow>& window) {
  if (!window) return {};
  return {kernel_axis(window->y), kernel_axis(window->x), static_cast<int>(window->channels),
          static_cast<int>(window->pitch)};
}

void add_window(KernelBuilder& kernel, std::string_view name, const kernels::ConvWindow& window) {
  if (!window.exists()) return;
  const auto field = [&](const std::string& member, int value) {
    kernel.field(fmt::format("{}.{}", name, member), value);
  };
  const auto add_axis = [&](const std::string& member, const kernels::WindowAxis& axis) {
    field(member + ".taps", axis.taps);
    field(member + ".stride", axis.stride);
    field(member + ".dilation", axis.dilation);
    field(member + ".padding", axis.padding);
    field(member + ".upsampling", axis.upsampling);
  };
  add_axis("y", window.y);
  add_axis("x", window.x);
  field("channels", window.channels);
  field("pitch", window.pitch);
}

void add_images(KernelBuilder& kernel, const kernels::ConvWindow& window) {
  if (!window.exists()) return;
  kernel.begin_member("images");
  kernel.scalar("source_height", ConvWindow::kSourceHeight);
  kernel.scalar("source_width", ConvWindow::kSourceWidth);
  kernel.scalar("token_height", ConvWindow::kTokenHeight);
  kernel.scalar("token_width", ConvWindow::kTokenWidth);
  kernel.scalar("height_reciprocal", ConvWindow::kHeightReciprocal);
  kernel.scalar("width_reciprocal", ConvWindow::kWidthReciprocal);
  kernel.end_member();
}

bool suits_im2col(const ConvWindow& window) {
  return window.channels % 8 == 0 && suits_im2col(window.y) && suits_im2col(window.x);
}

TensorMapArgument im2col_map(KernelBuilder& kernel, const ConvWindow& window, Shape box) {
  constexpr int kElementBytes = 2;
  const auto bytes = [](int slot) { return Quantity{.scalar = slot, .factor = kElementBytes}; };
  kernel.require({.of_buffer = false, .slot = Linear::kXStride, .least = window.channels});
  return {.buffer = Linear::kX,
          .element_bytes = kElementBytes,
          .sizes = {Quantity::constant(window.channels),
                    {.scalar = ConvWindow::kSourceWidth},
                    {.scalar = ConvWindow::kSourceHeight},
                    {.scalar = ConvWindow::kImages}},
          .stride_bytes = {bytes(Linear::kXStride), bytes(ConvWindow::kSourceRowStride),
                           bytes(ConvWindow::kSourceImageStride)},
          .box = {static_cast<u32>(box.cols), static_cast<u32>(box.rows), 1, 1},
          .swizzle_bytes = static_cast<int>(box.cols) * kElementBytes,
          .im2col = Im2col{{lower_corner(window.x), lower_corner(window.y)},
                           {upper_corner(window.x), upper_corner(window.y)},
                           {static_cast<u32>(window.x.stride), static_cast<u32>(window.y.stride)},
                           {.scalar = Linear::kBatch}}};
}

}  // namespace maskforge
