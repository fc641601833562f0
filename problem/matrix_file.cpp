#include "problem/matrix_file.h"

#include <algorithm>
#include <array>

#include "problem/files.h"
#include "problem/formats/npy.h"
#include "problem/formats/text_grid.h"

namespace maskforge {
namespace fs = std::filesystem;
namespace {

constexpr i64 kMaxWrittenEntries = i64{1} << 31;

bool is_text_file(const fs::path& path) {
  constexpr std::array kExtensions{".txt", ".csv", ".tsv"};
  return std::ranges::count(kExtensions, lower_case_extension(path)) > 0;
}

// One byte for each entry, 1 where it is stored.
Bytes indicator(const Mask& mask, Shape shape, Shape scale) {
  if (shape.rows * shape.cols > kMaxWrittenEntries) {
    refuse("a file of {} entries is over the limit of {}; write one entry per block with --grid",
           to_string(shape), kMaxWrittenEntries);
  }
  Bytes entries(shape.rows * shape.cols);
  for (i64 row = 0; row < shape.rows; ++row) {
    for (const i64 col : mask.columns(row / scale.rows)) {
      const i64 first = col * scale.cols;
      std::fill_n(&entries[row * shape.cols + first], std::min(scale.cols, shape.cols - first), 1);
    }
  }
  return entries;
}

}  // namespace

bool is_matrix_file(const fs::path& path) {
  return is_text_file(path) || lower_case_extension(path) == ".npy";
}

Matrix read_matrix(const fs::path& path, const LoadOptions& options, Content content) {
  const MappedFile file(path);
  return naming_file(path, [&] {
    const bool npy = is_npy(file.bytes()) || lower_case_extension(path) == ".npy";
    Matrix matrix = npy ? NpyArray(file.bytes()).to_matrix(content)
                        : parse_text_grid(text_of(file.bytes()), content);
    return options.transpose ? transposed(matrix) : std::move(matrix);
  });
}

Mask Mask::load(const fs::path& file, const LoadOptions& options) {
  const Matrix matrix = read_matrix(file, options, Content::pattern);
  return naming_file(file, [&] { return mask_of(matrix, options); });
}

void write_mask(const fs::path& path, const Mask& mask, bool grid) {
  if (!is_matrix_file(path)) {
    refuse("{}: the name must end in .npy, .txt, .csv or .tsv", printable(path.string()));
  }
  if (grid &&
      (mask.shape().rows % mask.block().rows != 0 || mask.shape().cols % mask.block().cols != 0)) {
    refuse("a grid cannot hold the ragged edge of {} in blocks of {}; leave out --grid",
           to_string(mask.shape()), to_string(mask.block()));
  }
  const Shape shape = grid ? mask.grid() : mask.shape();
  const Bytes entries = indicator(mask, shape, grid ? Shape{1, 1} : mask.block());
  const std::string extension = lower_case_extension(path);
  if (extension == ".npy") {
    write_file(path, format_npy("|b1", {shape.rows, shape.cols}, entries));
  } else {
    const char separator = extension == ".csv" ? ',' : extension == ".tsv" ? '\t' : ' ';
    write_file(path, bytes_of(format_text_grid(entries, shape.cols, separator)));
  }
}

}  // namespace maskforge
