#include "simulator/window.h"

namespace maskforge::test {
namespace {

// kernels::quotient
i64 quotient(i64 number, u64 reciprocal) {
  const u64 doubled = 2 * number;
  return static_cast<i64>(
      (doubled * (reciprocal >> 32) + (doubled * (reciprocal & UINT32_MAX) >> 32)) >> 32);
}

}  // namespace

SimulatedWindow::SimulatedWindow(const SimulatedKernel& kernel, const std::string& member)
    : kernel_(kernel) {
  const auto axis = [&](const std::string& name) {
    return kernels::WindowAxis{kernel.field(name + ".taps"), kernel.field(name + ".stride"),
                               kernel.field(name + ".dilation"), kernel.field(name + ".padding"),
                               kernel.field(name + ".upsampling")};
  };
  window_ = {axis(member + ".y"), axis(member + ".x"), kernel.field(member + ".channels"),
             kernel.field(member + ".pitch")};
  if (!exists()) return;
  source_ = {kernel.number("images_source_height"), kernel.number("images_source_width")};
  tokens_ = {kernel.number("images_token_height"), kernel.number("images_token_width")};
  height_reciprocal_ = kernel.number("images_height_reciprocal");
  width_reciprocal_ = kernel.number("images_width_reciprocal");
}

SimulatedWindow::Position SimulatedWindow::corner_of(i64 token) const {
  const i64 line = quotient(token, width_reciprocal_);
  const i64 image = quotient(line, height_reciprocal_);
  return {image, (line - image * tokens_.rows) * window_.y.stride - window_.y.padding,
          (token - line * tokens_.cols) * window_.x.stride - window_.x.padding};
}

SimulatedWindow::Position SimulatedWindow::tap_of(i64 col) const {
  const i64 tap = col / window_.pitch;
  expect(tap < i64{window_.y.taps} * window_.x.taps, "a column lies in a tap");
  return {0, tap / window_.x.taps * window_.y.dilation, tap % window_.x.taps * window_.x.dilation};
}

double SimulatedWindow::gather(i64 token, i64 col) const {
  const Position corner = corner_of(token);
  const Position tap = tap_of(col);
  const i64 y = corner.y + tap.y;
  const i64 x = corner.x + tap.x;
  const Shape up{window_.y.upsampling, window_.x.upsampling};
  if (y < 0 || y % up.rows != 0 || y / up.rows >= source_.rows || x < 0 || x % up.cols != 0 ||
      x / up.cols >= source_.cols || col % window_.pitch >= window_.channels)
    return 0;
  const i64 pixel = (corner.image * source_.rows + y / up.rows) * source_.cols + x / up.cols;
  return kernel_.load("x", pixel * kernel_.number("x_stride") + col % window_.pitch);
}

std::vector<double> SimulatedWindow::load_box(const std::string& name, i64 token, i64 tokens,
                                              i64 col) const {
  const Im2col& walk = kernel_.map(name).im2col.value();
  const auto [lower, upper, steps, windows] = walk;
  const i64 channels = kernel_.box(name).cols;
  const Position tap = tap_of(col);
  expect(col % window_.pitch + channels <= window_.pitch, "a box lies in one tap");
  for (int i = 0; i < 2; ++i) {
    expect(std::min(lower.at(i), upper.at(i)) >= -128 && std::max(lower.at(i), upper.at(i)) < 128 &&
               steps.at(i) <= 8 && std::max(tap.x, tap.y) < 256,
           "the limits of im2col mode");
  }
  std::vector<double> box;
  Position at = corner_of(token);
  for (i64 row = 0; row < tokens; ++row) {
    expect(at.x >= lower[0] && at.x < source_.cols + upper[0] && at.y >= lower[1] &&
               at.y < source_.rows + upper[1],
           "a window starts within the bounding box");
    for (i64 channel = col % window_.pitch; channel < col % window_.pitch + channels; ++channel)
      box.push_back(kernel_.load(name, {channel, at.x + tap.x, at.y + tap.y, at.image}));
    at.x += steps[0];
    if (at.x >= source_.cols + upper[0]) at = {at.image, at.y + steps[1], lower[0]};
    if (at.y >= source_.rows + upper[1]) at = {at.image + 1, lower[1], lower[0]};
  }
  return box;
}

}  // namespace maskforge::test
