// From the paths on a command line to named layers. What a reader passed over or detected is
// reported on standard error.
#pragma once

#include "problem/manifest.h"

namespace maskforge::cli {

struct Shard {
  std::string whole;  // the name of the layer that was cut
  i64 index = 0;
};

struct Layer {
  std::string name;
  Mask mask;
  LayerSettings settings;      // with the file's type, unless one was asked for
  std::optional<Shard> shard;  // if all of the layer's shards were loaded
};

struct LoadedLayer : Layer {
  Matrix matrix;
};

// Which one counts if both name a block.
enum class BlockFrom { manifest, flag };

// `path` is FILE, FILE:TENSOR or MANIFEST:LAYER.
LoadedLayer load_layer(const std::filesystem::path& path, const LayerSettings& settings,
                       Content content = Content::pattern,
                       BlockFrom block_from = BlockFrom::manifest);

// `path` names it in messages.
LoadedLayer layer_of(const std::filesystem::path& path, Matrix matrix,
                     const LayerSettings& settings);

// The shards of all of a manifest's layers, or of the one that MANIFEST:LAYER names.
std::vector<Layer> load_manifest(const std::filesystem::path& path, const LayerSettings& settings);

// Says `text` about `subject` on standard error.
void print_note(std::string_view subject, std::string_view text);

}  // namespace maskforge::cli
