// All the layers that `tune` is pointed at.
#pragma once

#include "cli/layers.h"

namespace maskforge::cli {

struct Skipped {
  std::string name;
  std::string reason;
};

struct Model {
  std::vector<Layer> layers;  // a layer's shards are neighbours
  std::vector<Skipped> skipped;
};

// A folder stands for the files in it and below it, in natural order. A checkpoint stands for its
// matrices that have up to `max_density` of their blocks. Refuses paths that give no layer.
Model load_model(std::span<const std::string> paths, const LayerSettings& settings,
                 double max_density);

}  // namespace maskforge::cli
