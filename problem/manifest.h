// A JSON list of layers, each with its own settings. docs/models.md describes it for users.
#pragma once

#include "maskforge/sparse_matrix.h"
#include "problem/linear.h"
#include "problem/matrix.h"

namespace maskforge {

// All that a request can say, and how its file is read.
struct LayerSettings {
  LoadOptions load;
  std::optional<DType> dtype;   // by default the file's
  LinearParameters parameters;  // but for the type
  bool compact = false;
  int layouts = 1;
  std::vector<i64> batches;

  // With the type, which for a bare pattern is the default one.
  LinearParameters typed_parameters() const;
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
