// From a manifest's layer to the masks or weights of its shards.
#pragma once

#include "problem/manifest.h"

namespace maskforge {

class LayerParts {
 public:
  // Reads the files. Parts whose blocks differ get the largest block that divides them all.
  LayerParts(ManifestLayer layer, Content content);

  // The layer's, with the block and the type that the files gave.
  const LayerSettings& settings() const { return layer_.settings; }
  const std::vector<std::string>& notes() const { return notes_; }

  std::vector<Mask> masks() const;
  // In a type that holds the values of all parts as they are. Needs Content::values.
  std::vector<SparseMatrix> weights() const;

 private:
  DType exact_type() const;

  ManifestLayer layer_;
  std::vector<Matrix> matrices_;
  std::vector<std::string> notes_;
};

}  // namespace maskforge
