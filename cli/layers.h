// From the paths on a command line to named masks.
#pragma once

#include "problem/matrix.h"

namespace maskforge::cli {

struct LayerFile {
  std::string name;
  Mask mask;
  std::optional<DType> dtype;  // of a file of floating-point values
};

// A detected block shape is reported on standard error.
Mask mask_from(const std::filesystem::path& path, const Matrix& matrix, const LoadOptions& options);

LayerFile load_layer(const std::filesystem::path& path, const LoadOptions& options);

// A folder stands for the matrix files in it and below it, in natural order.
std::vector<LayerFile> load_layers(std::span<const std::string> paths, const LoadOptions& options);

}  // namespace maskforge::cli
