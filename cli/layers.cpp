#include "cli/layers.h"

#include <algorithm>
#include <cstring>

#include "problem/matrix_file.h"

namespace maskforge::cli {
namespace fs = std::filesystem;
namespace {

std::vector<fs::path> files_below(const fs::path& folder) {
  std::vector<fs::path> files;
  try {
    for (auto entry = fs::recursive_directory_iterator(folder); entry != end(entry); ++entry) {
      if (entry->path().filename().string().starts_with('.')) {
        entry.disable_recursion_pending();
      } else if (!entry->is_directory() && is_matrix_file(entry->path())) {
        files.push_back(entry->path());
      }
    }
  } catch (const fs::filesystem_error& error) {
    refuse("cannot read the folder {}: {}", printable(folder.string()), error.code().message());
  }
  if (files.empty()) refuse("the folder {} has no mask files", printable(folder.string()));
  std::ranges::sort(files, [](const fs::path& a, const fs::path& b) {
    return ::strverscmp(a.c_str(), b.c_str()) < 0;
  });
  return files;
}

}  // namespace

Mask mask_from(const fs::path& path, const Matrix& matrix, const LoadOptions& options) {
  Mask mask = naming_file(path, [&] { return mask_of(matrix, options); });
  if (!options.block) {
    fmt::print(stderr, "{}: detected blocks of {}\n", printable(path.string()),
               to_string(mask.block()));
  }
  return mask;
}

LayerFile load_layer(const fs::path& path, const LoadOptions& options) {
  const Matrix matrix = read_matrix(path, options, Content::pattern);
  // A grid's entries say which blocks exist, so their type is not the weights'.
  return {path.stem().string(), mask_from(path, matrix, options),
          options.grid ? std::nullopt : matrix.dtype};
}

std::vector<LayerFile> load_layers(std::span<const std::string> paths, const LoadOptions& options) {
  std::vector<LayerFile> layers;
  for (const std::string& path : paths) {
    std::error_code ignored;
    if (!fs::is_directory(path, ignored)) {
      layers.push_back(load_layer(path, options));
      continue;
    }
    for (const fs::path& file : files_below(path)) {
      layers.push_back(load_layer(file, options));
      layers.back().name = file.lexically_relative(path).replace_extension().string();
    }
  }
  return layers;
}

}  // namespace maskforge::cli
