// From a manifest's layer to the masks or weights of its shards.
#pragma once

#include "io/manifest/manifest.h"

namespace maskforge {

class LayerParts {
 public:
  // Reads the files. Without a block, the layer gets the largest that divides those of all its
  // parts and has an edge at every cut and joint.
  LayerParts(ManifestLayer layer, Content content);

  // The layer's, with the block and the type that the files gave.
  const LayerSettings& settings() const { return layer_.settings; }
  const std::vector<std::string>& notes() const { return notes_; }

  // One for each shard.
  std::vector<Mask> masks() const;
  // The entries that the files hold for a shard: of a grid, one for each block. masks() must
  // succeed.
  Matrix entries(i64 shard) const;

 private:
  // A rectangle of a part, in elements.
  struct Window {
    Range rows;
    Range cols;

    Range& along(Axis axis) { return axis == Axis::rows ? rows : cols; }
  };

  Shape unit() const;
  Shape extent(std::size_t part) const;
  Window window(std::size_t part, i64 shard) const;
  Shape fit_to_cuts(Shape block) const;

  ManifestLayer layer_;
  std::vector<Matrix> matrices_;
  std::vector<std::string> notes_;
};

}  // namespace maskforge
