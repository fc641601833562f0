#include "generator/cpu/linear/window.h"

#include "problem/ops/weight_gradient.h"

namespace maskforge::cpu {
namespace {

static_assert(int{WeightGradient::kX} == Linear::kX &&
              int{WeightGradient::kXStride} == Linear::kXStride);

struct Position {
  Value index;
  Value exists;
};

Position position_of(const WindowAxis& axis, const Value& fine, const Value& length) {
  const Value index = fine / axis.upsampling;
  const Value inside = less(-1, fine) & less(index, length);
  return {index, axis.upsampling == 1 ? inside : inside & equal(fine % axis.upsampling, 0)};
}

// Where a token's first tap lies, and the first line of its image.
struct Corner {
  Value line, y, x;
};

}  // namespace

WindowSquares::WindowSquares(const ConvWindow& window, const Elements& elements, Module& module)
    : window_(window),
      elements_(elements),
      zeros_(module.add_scratch(round_up(window.channels, elements.lanes()) *
                                size_of(elements.accumulator()))) {}

void WindowSquares::add_group(const Mask& mask, std::span<const i32> block_cols, Range cols) {
  const i64 width = mask.block().cols;
  std::vector<bool> used(mask.grid().cols);
  for (const i32 col : block_cols) used[col] = true;
  for (i64 first = 0; first < mask.shape().cols; first += window_.pitch) {
    for (i64 channel = 0; channel < window_.pitch; channel += elements_.lanes()) {
      const i64 col = first + channel;
      const i64 last = first + std::min(channel + elements_.lanes(), window_.pitch) - 1;
      const auto end = used.begin() + last / width + 1;
      if (col >= cols.begin && col < cols.end &&
          std::find(used.begin() + col / width, end, true) != end)
        channels_.push_back(static_cast<u32>(channel));
    }
    starts_.push_back(static_cast<u32>(channels_.size()));
  }
}

void WindowSquares::add_tables(Module& module) const {
  module.add_table("square_channels", channels_, window_.pitch);
  module.add_table("tap_starts", starts_, UINT32_MAX);
}

void WindowSquares::for_each(Routine& f, const Value& group, const Values& tokens,
                             const Body& body) const {
  const int lanes = elements_.lanes();
  f.loop(0, window_.channels, lanes, [&](const Value& at) {
    (f.scratch(zeros_, elements_.accumulator()) + at)
        .store(f.constant({elements_.accumulator(), lanes}, 0));
  });
  const Pointer zeros = f.scratch(zeros_, elements_.stored());
  const Value height = f.scalar(ConvWindow::kSourceHeight);
  const Value width = f.scalar(ConvWindow::kSourceWidth);
  const Value token_height = f.scalar(ConvWindow::kTokenHeight);
  const Value token_width = f.scalar(ConvWindow::kTokenWidth);
  std::vector<Corner> corners;
  for (const Value& token : tokens) {
    const Value line = token / token_width;
    corners.push_back({line / token_height * height,
                       line % token_height * window_.y.stride - window_.y.padding,
                       token % token_width * window_.x.stride - window_.x.padding});
  }
  const auto row_under = [&](const Corner& corner, const Value& down, const Value& across) {
    const Position y = position_of(window_.y, corner.y + down, height);
    const Position x = position_of(window_.x, corner.x + across, width);
    const Value pixel = (corner.line + y.index) * width + x.index;
    const Pointer own =
        f.buffer(Linear::kX, elements_.stored()) + pixel * f.scalar(Linear::kXStride);
    return Pointer{select(y.exists & x.exists, own.address, zeros.address), own.element};
  };

  const Pointer starts = f.table("tap_starts") + group * window_.taps();
  const auto rest = static_cast<int>(window_.channels % lanes);
  f.loop(0, window_.taps(), 1, [&](const Value& tap) {
    const Value begin = starts[tap];
    const Value end = starts[tap + 1];
    f.when(less(begin, end), [&] {
      const Value down = tap / window_.x.taps * window_.y.dilation;
      const Value across = tap % window_.x.taps * window_.x.dilation;
      std::vector<Pointer> pixels;
      for (const Corner& corner : corners) pixels.push_back(row_under(corner, down, across));
      f.loop(begin, end, 1, [&](const Value& index) {
        const Value channel = f.table("square_channels")[index];
        const Value col = tap * window_.pitch + channel;
        // A wide block may go on for whole squares past the last channel.
        const bool overhangs = window_.pitch > round_up(window_.channels, lanes);
        const Value is_real = overhangs ? less(channel, window_.channels) : 1;
        std::vector<Pointer> rows;
        for (const Pointer& pixel : pixels)
          rows.push_back(
              {select(is_real, (pixel + channel).address, zeros.address), pixel.element});
        f.when(
            rest == 0 ? 1 : less(channel, window_.channels - rest), [&] { body(col, rows, lanes); },
            [&] { body(col, rows, rest); });
      });
    });
  });
}

}  // namespace maskforge::cpu
