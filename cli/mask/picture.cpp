#include "cli/mask/picture.h"

#include <png.h>

#include <algorithm>
#include <array>

#include "base/fields.h"
#include "base/files.h"
#include "base/text_decoder.h"
#include "problem/mask/mask_ops.h"

namespace maskforge::cli {
namespace {

// The mask in cells of `step` blocks. A shade is 0 only if the cell is empty, and `darkest` only if
// it is full.
class Cells {
 public:
  Cells(const Mask& mask, Shape step, int darkest)
      : shape_(grid_of(mask.grid(), step)), shades_(shape_.rows * shape_.cols) {
    const Shape grid = mask.grid();
    for (i64 row = 0; row < shape_.rows; ++row) {
      const i64 height = std::min(step.rows, grid.rows - row * step.rows);
      std::vector<i64> counts(shape_.cols);
      for (i64 inner = 0; inner < height; ++inner) {
        for (const i32 col : mask.columns(row * step.rows + inner)) ++counts[col / step.cols];
      }
      for (i64 col = 0; col < shape_.cols; ++col) {
        const i64 area = height * std::min(step.cols, grid.cols - col * step.cols);
        shades_[row * shape_.cols + col] =
            counts[col] == 0 ? 0 : 1 + counts[col] * (darkest - 1) / area;
      }
    }
  }

  Shape shape() const { return shape_; }
  int at(i64 row, i64 col) const { return shades_[row * shape_.cols + col]; }

 private:
  Shape shape_;
  Bytes shades_;
};

constexpr int kDarkest = 15;

// Cells and their size in pixels, in about the proportions of the matrix.
struct Raster {
  Cells cells;
  Shape pixels;
};

Raster raster_of(const Mask& mask, i64 size) {
  const Shape grid = mask.grid();
  const Shape block = mask.block();
  const i64 longest = std::max(grid.rows * block.rows, grid.cols * block.cols);
  const Shape step{ceil_div(longest, size * block.rows), ceil_div(longest, size * block.cols)};
  return {Cells(mask, step, kDarkest),
          {std::max<i64>(1, size * block.rows / longest),
           std::max<i64>(1, size * block.cols / longest)}};
}

// From white to dark blue, with a first step that is easy to see.
std::array<std::uint8_t, 3> colour_of(int shade) {
  const int ink = shade == 0 ? 0 : shade + 3;
  const auto mix = [ink](int full) {
    return static_cast<std::uint8_t>(255 - (255 - full) * ink / (kDarkest + 3));
  };
  return {mix(0x1b), mix(0x3a), mix(0x6b)};
}

std::string as_xml_text(std::string_view name) {
  const std::string text = printable(naming(name, [&] { return decode_text(name); }));
  return replaced(replaced(replaced(text, "&", "&#38;"), "<", "&#60;"), ">", "&#62;");
}

std::string repeated(std::string_view text, i64 count) {
  std::string result;
  while (count-- > 0) result += text;
  return result;
}

}  // namespace

std::string draw_text(const Mask& mask, i64 width) {
  constexpr std::array kShades{" ", "░", "▒", "▓", "█"};
  const Shape grid = mask.grid();
  const i64 inner_width = width - 2;
  // A character is about twice as high as it is wide.
  const i64 repeat = 2 * grid.cols <= inner_width ? 2 : 1;
  const i64 across = ceil_div(grid.cols, inner_width);
  const Shape step{std::max(across * 2 / repeat, ceil_div(grid.rows, 2 * inner_width)), across};
  const Cells cells(mask, step, kShades.size() - 1);
  const std::string rule = repeated("─", cells.shape().cols * repeat);
  std::string text = "┌" + rule + "┐\n";
  for (i64 row = 0; row < cells.shape().rows; ++row) {
    text += "│";
    for (i64 col = 0; col < cells.shape().cols; ++col)
      text += repeated(kShades.at(cells.at(row, col)), repeat);
    text += "│\n";
  }
  return fmt::format("{}└{}┘\n{} in blocks of {}, {:.1f}% stored; a cell is {} blocks\n", text,
                     rule, to_string(mask.shape()), to_string(mask.block()), 100 * mask.density(),
                     to_string(step));
}

Bytes draw_png(const Mask& mask, i64 size) {
  const auto [cells, pixels] = raster_of(mask, size);
  png_image image{.version = PNG_IMAGE_VERSION,
                  .width = static_cast<u32>(cells.shape().cols * pixels.cols),
                  .height = static_cast<u32>(cells.shape().rows * pixels.rows),
                  .format = PNG_FORMAT_RGB_COLORMAP,
                  .colormap_entries = kDarkest + 1};
  Bytes palette;
  for (int shade = 0; shade <= kDarkest; ++shade)
    std::ranges::copy(colour_of(shade), std::back_inserter(palette));
  Bytes shades;
  for (i64 y = 0; y < image.height; ++y) {
    for (i64 x = 0; x < image.width; ++x)
      shades.push_back(cells.at(y / pixels.rows, x / pixels.cols));
  }
  png_alloc_size_t bytes = PNG_IMAGE_PNG_SIZE_MAX(image);
  Bytes file(bytes);
  if (png_image_write_to_memory(&image, file.data(), &bytes, 0, shades.data(), 0, palette.data()) ==
      0) {
    fail("cannot make the PNG: {}", static_cast<const char*>(image.message));
  }
  file.resize(bytes);
  return file;
}

std::string draw_svg(const Mask& mask, i64 size, std::string_view title) {
  const auto [cells, pixels] = raster_of(mask, size);
  const Shape shape = cells.shape();
  std::array<std::string, kDarkest + 1> paths;
  paths[0] = fmt::format("M0 0h{0}v{1}h-{0}z", shape.cols, shape.rows);
  for (i64 row = 0; row < shape.rows; ++row) {
    for (i64 col = 0, end = 0; col < shape.cols; col = end) {
      const int shade = cells.at(row, col);
      while (end < shape.cols && cells.at(row, end) == shade) ++end;
      if (shade > 0) paths.at(shade) += fmt::format("M{0} {1}h{2}v1h-{2}z", col, row, end - col);
    }
  }
  std::string svg = fmt::format(
      "<svg xmlns=\"http://www.w3.org/2000/svg\" width=\"{}\" height=\"{}\" viewBox=\"0 0 {} {}\" "
      "preserveAspectRatio=\"none\" shape-rendering=\"crispEdges\">\n<title>{}: {} in blocks of "
      "{}</title>\n",
      shape.cols * pixels.cols, shape.rows * pixels.rows, shape.cols, shape.rows,
      as_xml_text(title), to_string(mask.shape()), to_string(mask.block()));
  for (int shade = 0; shade <= kDarkest; ++shade) {
    if (paths.at(shade).empty()) continue;
    const auto [red, green, blue] = colour_of(shade);
    svg += fmt::format("<path fill=\"#{:02x}{:02x}{:02x}\" d=\"{}\"/>\n", red, green, blue,
                       paths.at(shade));
  }
  return svg + "</svg>\n";
}

}  // namespace maskforge::cli
