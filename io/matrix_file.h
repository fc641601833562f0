// Reading and writing by file name: the one place that knows which formats exist.
#pragma once

#include <filesystem>

#include "base/files.h"
#include "problem/mask/matrix.h"

namespace maskforge {

// A file, or one of the things in it, written FILE:NAME.
struct Source {
  // A file whose own name has a colon is taken whole.
  explicit Source(const std::filesystem::path& path);

  std::filesystem::path file;
  std::optional<std::string> name;
};

// The name without its folder and its extensions.
std::string matrix_stem(const std::filesystem::path& path);

// Whether a folder's file is one matrix, judged by its extension.
bool is_matrix_file(const std::filesystem::path& path);

// Why a sound file of NumPy's, such as a bias, does not stand for a matrix. Reads headers only.
std::optional<std::string> why_no_matrix(const std::filesystem::path& path);

// `path` may be FILE:NAME. Applies `options.transpose`. Errors name the file.
Matrix read_matrix(const std::filesystem::path& path, const LoadOptions& options, Content content);

// Whether the format that the extension names tells a stored zero from no entry.
bool keeps_zeros(const std::filesystem::path& path);

// Refuses what write_matrix would, before the matrix is made.
void check_matrix_output(const std::filesystem::path& path, Shape shape = {}, i64 entries = 0);

// In the format that the extension names.
void write_matrix(const std::filesystem::path& path, const Matrix& matrix);

// Writes elements, or one entry for each block if `grid`.
void write_mask(const std::filesystem::path& path, const Mask& mask, bool grid);

}  // namespace maskforge
