// Reading and writing by file name: the one place that knows which formats exist.
#pragma once

#include <filesystem>

#include "problem/matrix.h"

namespace maskforge {

// Whether a folder's file is worth reading, judged by its extension.
bool is_matrix_file(const std::filesystem::path& path);

// Applies `options.transpose`. Errors name the file.
Matrix read_matrix(const std::filesystem::path& path, const LoadOptions& options, Content content);

// Writes elements, or one entry for each block if `grid`, in the format that the extension names.
void write_mask(const std::filesystem::path& path, const Mask& mask, bool grid);

// Runs `read` and puts the file's name in front of an InputError that it throws.
template <class Read>
auto naming_file(const std::filesystem::path& path, Read read) {
  try {
    return read();
  } catch (const InputError& error) {
    refuse("{}: {}", printable(path.string()), error.what());
  }
}

}  // namespace maskforge
