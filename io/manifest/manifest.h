// A JSON list of layers, each with its own settings. docs/models.md describes it for users.
#pragma once

#include "maskforge/sparse_matrix.h"
#include "problem/mask/matrix.h"
#include "problem/ops/settings.h"

namespace maskforge {

// Without a type, it takes that of its files.
struct LayerSettings : LayerSpec {
  LoadOptions load;
};

struct LayerPart {
  std::filesystem::path file;
  bool transpose = false;
  std::optional<Range> rows;
  std::optional<Range> cols;
};

// The parts are sliced, then cut into shards, and the same shard of all parts is concatenated.
struct ManifestLayer {
  std::string name;
  LayerSettings settings;
  std::vector<LayerPart> parts;
  bool apart = false;          // each part is a mask of its own, and none is concatenated
  std::optional<Shape> shape;  // without parts: every block is stored
  Axis concat_axis = Axis::rows;
  i64 shards = 1;
  Axis shard_axis = Axis::rows;

  std::string shard_name(i64 shard) const;
};

// By the name: *.json, but no checkpoint's index.
bool is_manifest(const std::filesystem::path& path);

// What the manifest leaves out comes from `base`. Files are relative to `folder`, and not opened.
std::vector<ManifestLayer> parse_manifest(std::string_view json,
                                          const std::filesystem::path& folder,
                                          const LayerSettings& base);

}  // namespace maskforge
