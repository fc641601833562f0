#include "cli/layers.h"

#include <algorithm>

#include "problem/layer_parts.h"
#include "problem/matrix_file.h"

namespace maskforge::cli {
namespace fs = std::filesystem;
namespace {

// A manifest's layer, or one of its shards.
struct Selection {
  ManifestLayer layer;
  std::optional<i64> shard;
};

std::vector<Selection> select_layers(const Source& source, const LayerSettings& settings) {
  const MappedFile file(source.file);
  std::vector<Selection> selected;
  const auto layers = naming_file(source.file, [&] {
    return parse_manifest(text_of(file.bytes()), source.file.parent_path(), settings);
  });
  for (const ManifestLayer& layer : layers) {
    if (!source.name || source.name == layer.name) selected.push_back({layer});
    for (i64 shard = 0; source.name && layer.shards > 1 && shard < layer.shards; ++shard) {
      if (source.name == layer.shard_name(shard)) selected.push_back({layer, shard});
    }
  }
  if (selected.empty()) {
    refuse("{}: there is no layer {}; the first is {}", printable(source.file.string()),
           excerpt(*source.name), excerpt(layers.front().shard_name(0)));
  }
  return selected;
}

// Reads a layer's files, and has `use` called with them.
template <class Use>
auto with_parts(const Source& source, const ManifestLayer& layer, Content content, Use use) {
  const std::string place = fmt::format("{}: layer {}", source.file.string(), layer.name);
  return naming(place, [&] {
    const LayerParts parts(layer, content);
    for (const std::string& note : parts.notes()) print_note(place, note);
    return use(parts);
  });
}

LoadedLayer load_manifest_layer(const Source& source, const LayerSettings& given, Content content,
                                BlockFrom block_from) {
  const std::vector<Selection> selected = select_layers(source, given);
  ManifestLayer layer = selected.front().layer;
  if (selected.size() > 1 || (layer.shards > 1 && !selected.front().shard)) {
    refuse("{0} holds several layers or shards; name one, such as {0}:{1}",
           printable(source.file.string()), printable(layer.shard_name(0)));
  }
  LoadOptions& load = layer.settings.load;
  if (block_from == BlockFrom::flag && given.load.block && given.load.block != load.block) {
    if (load.grid) {
      refuse("{}: the layer {} is a grid of blocks of {}, which --block cannot change",
             printable(source.file.string()), excerpt(layer.name), to_string(*load.block));
    }
    load.block = given.load.block;
  }
  const i64 shard = selected.front().shard.value_or(0);
  return with_parts(source, layer, content, [&](const LayerParts& parts) -> LoadedLayer {
    return {{layer.shard_name(shard), parts.masks()[shard], parts.settings()},
            parts.entries(shard)};
  });
}

}  // namespace

void print_note(std::string_view subject, std::string_view text) {
  fmt::print(stderr, "{}: {}\n", printable(subject), printable(text));
}

LoadedLayer layer_of(const fs::path& path, Matrix matrix, const LayerSettings& settings) {
  Layer layer{Source(path).name.value_or(matrix_stem(path)),
              naming_file(path, [&] { return mask_of(matrix, settings.load); }), settings};
  if (!settings.dtype) layer.settings.dtype = own_type(matrix, settings.load);
  for (const std::string& note : matrix.traits.notes) print_note(path.native(), note);
  if (!settings.load.block && !matrix.traits.block) {
    print_note(path.native(), "detected blocks of " + to_string(layer.mask.block()));
  }
  return {std::move(layer), std::move(matrix)};
}

LoadedLayer load_layer(const fs::path& path, const LayerSettings& settings, Content content,
                       BlockFrom block_from) {
  const Source source(path);
  if (is_manifest(source.file)) return load_manifest_layer(source, settings, content, block_from);
  return layer_of(path, read_matrix(path, settings.load, content), settings);
}

std::vector<Layer> load_manifest(const fs::path& path, const LayerSettings& settings) {
  const Source source(path);
  std::vector<Layer> layers;
  for (const Selection& selected : select_layers(source, settings)) {
    const ManifestLayer& layer = selected.layer;
    with_parts(source, layer, Content::pattern, [&](const LayerParts& parts) {
      const std::vector<Mask> masks = parts.masks();
      for (i64 shard = 0; shard < layer.shards; ++shard) {
        if (selected.shard.value_or(shard) != shard) continue;
        layers.push_back({layer.shard_name(shard), masks[shard], parts.settings()});
        if (layer.shards > 1 && !selected.shard) layers.back().shard = {layer.name, shard};
      }
    });
  }
  return layers;
}

}  // namespace maskforge::cli
