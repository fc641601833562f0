#include "cli/layers.h"

#include <algorithm>
#include <numeric>

#include "io/manifest/layer_parts.h"
#include "io/matrix_file.h"
#include "maskforge/patterns.h"
#include "problem/ops/attention_request.h"
#include "problem/weights/fine.h"

namespace maskforge::cli {
namespace fs = std::filesystem;
namespace {

const Text kNotGiven;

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
    refuse("{}: there is no layer {}; the first is {}", shown(source.file), excerpt(*source.name),
           excerpt(layers.front().shard_name(0)));
  }
  return selected;
}

// Has a layer take the type and the block of one more of its masks. Returns whether its earlier
// masks had that block too.
bool adopt(LayerSettings& layer, const LayerSettings& part) {
  if (!layer.attends() && part.dtype) {  // whose masks hold no weights
    if (layer.dtype && layer.dtype != part.dtype) {
      refuse("the masks are {} and {}; choose one with 'dtype'", name_of(*layer.dtype),
             name_of(*part.dtype));
    }
    layer.dtype = part.dtype;
  }
  const Shape own = *part.load.block;
  const Shape before = layer.load.block.value_or(own);
  layer.load.block = {std::gcd(before.rows, own.rows), std::gcd(before.cols, own.cols)};
  return before == own;
}

// One for each shard, or only the `chosen` one. Masks that lie apart are read one at a time.
std::vector<LoadedLayer> read_shards(const std::string& place, ManifestLayer layer,
                                     std::optional<i64> chosen, std::optional<Content> content) {
  if (layer.shape) {
    const std::optional<Shape> block = layer.settings.load.block;
    if (!block && layer.settings.attends()) refuse("attention needs a block beside its shape");
    const double density = layer.settings.op == LayerKind::selection ? 0 : 1;  // it reads no block
    const Mask mask = patterns::uniform(*layer.shape, block.value_or(*layer.shape), density);
    return {{{layer.name, std::vector(layer.settings.parts(), mask), layer.settings}}};
  }
  std::vector<LoadedLayer> shards(chosen ? 1 : layer.shards);
  LayerSettings found = layer.settings;
  bool alike = true;
  const std::vector<LayerPart> all = layer.parts;
  for (std::size_t i = 0; i < (layer.apart ? all.size() : 1); ++i) {
    if (layer.apart) layer.parts = {all[i]};
    const LayerParts parts(layer, content.value_or(Content::pattern));
    for (const std::string& note : parts.notes()) print_note(place, note);
    alike &= adopt(found, parts.settings());
    const std::vector<Mask> masks = parts.masks();
    for (i64 shard = 0; shard < std::ssize(shards); ++shard) {
      shards[shard].masks.push_back(masks[chosen.value_or(shard)]);
      if (content) shards[shard].matrices.push_back(parts.entries(chosen.value_or(shard)));
    }
  }
  if (!alike) {
    print_note(place, "the masks share blocks of " + to_string(*found.load.block));
    layer.parts = all;
    layer.settings = found;
    return read_shards(place, std::move(layer), chosen, content);
  }
  for (i64 shard = 0; shard < std::ssize(shards); ++shard) {
    shards[shard].name = layer.shard_name(chosen.value_or(shard));
    shards[shard].settings = found;
    if (shards.size() > 1) shards[shard].shard = {layer.name, shard};
  }
  return shards;
}

std::vector<LoadedLayer> read_selection(const Source& source, const Selection& selection,
                                        std::optional<Content> content) {
  const std::string place = fmt::format("{}: layer {}", source.file.string(), selection.layer.name);
  return naming(place,
                [&] { return read_shards(place, selection.layer, selection.shard, content); });
}

Selection select_one(const Source& source, const LayerSettings& settings) {
  std::vector<Selection> selected = select_layers(source, settings);
  const ManifestLayer& layer = selected.front().layer;
  if (selected.size() > 1 || (layer.shards > 1 && !selected.front().shard)) {
    refuse("{0} holds several layers or shards; name one, such as {0}:{1}", shown(source.file),
           printable(layer.shard_name(0)));
  }
  return std::move(selected.front());
}

std::string name_of_file(const fs::path& path) {
  return Source(path).name.value_or(matrix_stem(path));
}

// The layer that a manifest with the same files and settings would have.
ManifestLayer layer_from(const Words& paths, const Text& shape, const LayerSettings& settings) {
  ManifestLayer layer{.settings = settings, .apart = true};
  if (shape) {
    if (!paths.empty()) refuse("give either paths or --shape");
    layer.shape = parse_shape("--shape", *shape);
    layer.name = "full " + to_string(*layer.shape);
    return layer;
  }
  if (paths.empty()) refuse("name the layer's file, or give its --shape");
  for (const std::string& path : paths) {
    std::error_code ignored;
    if (names_manifest(path) || fs::is_directory(path, ignored)) {
      refuse("{}: the paths are the masks of one layer here, so each must be FILE or FILE:TENSOR",
             printable(path));
    }
    layer.parts.push_back({path, settings.load.transpose});
  }
  layer.name = name_of_file(paths.front());
  return layer;
}

}  // namespace

void print_note(std::string_view subject, std::string_view text) {
  fmt::print(stderr, "{}: {}\n", printable(subject), printable(text));
}

LoadedLayer layer_of(const fs::path& path, Matrix matrix, const LayerSettings& settings) {
  const Mask mask = naming_file(path, [&] { return mask_of(matrix, settings.load); });
  LoadedLayer layer{{name_of_file(path), {mask}, settings}};
  if (!settings.dtype) layer.settings.dtype = own_type(matrix, settings.load);
  for (const std::string& note : matrix.traits.notes) print_note(path.native(), note);
  if (!settings.load.block && !matrix.traits.block) {
    print_note(path.native(), "detected blocks of " + to_string(mask.block()));
  }
  layer.matrices.push_back(std::move(matrix));
  return layer;
}

bool names_manifest(const std::string& path) { return is_manifest(Source(path).file); }

LoadedLayer load_matrix(const fs::path& path, const LoadOptions& load, Content content) {
  if (!names_manifest(path)) return layer_of(path, read_matrix(path, load, content), {{}, load});
  const Source source(path);
  Selection selection = select_one(source, {{}, load});
  ManifestLayer& layer = selection.layer;
  if (layer.shape || (layer.apart && layer.parts.size() > 1)) {
    refuse("{}: the layer {} is not one matrix from files", shown(source.file),
           excerpt(layer.name));
  }
  if (LoadOptions& own = layer.settings.load; load.block && load.block != own.block) {
    if (own.grid) {
      refuse("{}: the layer {} is a grid of blocks of {}, which --block cannot change",
             shown(source.file), excerpt(layer.name), to_string(*own.block));
    }
    own.block = load.block;
  }
  return std::move(read_selection(source, selection, content).front());
}

std::vector<Layer> load_manifest(const fs::path& path, const LayerSettings& settings) {
  const Source source(path);
  std::vector<Layer> layers;
  for (const Selection& selection : select_layers(source, settings))
    std::ranges::move(read_selection(source, selection, {}), std::back_inserter(layers));
  return layers;
}

std::vector<std::shared_ptr<const Operation>> Layer::operations_on(const Target& target) const {
  return naming("layer " + name, [&] {
    return as_tuned_on(target, settings_on(target, settings)).operations(masks);
  });
}

Problem Layer::first_problem_on(const Target& target, i64 batch) const {
  Problem problem{operations_on(target).front(), batch};
  check_runs_on(target, *problem.operation, name);
  return problem;
}

void check_runs_on(const Target& target, const Operation& operation, const std::string& name) {
  naming("layer " + name, [&] { operation.check_target(target); });
}

LayerFlags::LayerFlags(const Command& command, const std::string& paths_help, const Words& omitted,
                       unsigned layer_kinds)
    : paths(command.list("paths", "PATH", paths_help)),
      shape(std::ranges::count(omitted, "shape") > 0
                ? kNotGiven
                : command.option("--shape", "NxK",
                                 "In place of paths: a full mask, by default of one block")),
      mask{command},
      operation(command, omitted, layer_kinds) {}

LayerSettings LayerFlags::settings(const Text& batches) const {
  LayerSettings settings = operation.parse();
  settings.load = mask.parse();
  if (batches) settings.batches = parse_batches(*batches);
  // A manifest's layers may have other operations.
  if (paths.empty() || !std::ranges::all_of(paths, names_manifest)) check_flags_apply(settings);
  return settings;
}

LoadedLayer load_layer(const Words& paths, const Text& shape, const LayerSettings& settings,
                       std::optional<Content> content) {
  const bool alone = paths.size() == 1 && !shape;
  if (alone && names_manifest(paths.front())) {
    const Source source(paths.front());
    return std::move(read_selection(source, select_one(source, settings), content).front());
  }
  if (alone && settings.op == LayerKind::linear) {
    const fs::path path = paths.front();
    return layer_of(path, read_matrix(path, settings.load, content.value_or(Content::pattern)),
                    settings);
  }
  const ManifestLayer layer = layer_from(paths, shape, settings);
  return std::move(read_shards("layer " + layer.name, layer, {}, content).front());
}

Layer ProblemFlags::load() const {
  Layer loaded = load_layer(layer.paths, layer.shape, layer.settings());
  if (!pass) return loaded;
  LayerSettings& settings = loaded.settings;
  settings.passes = {parse_name<LayerPass>(*pass)};
  auto& attention = settings.options<AttentionRequest>();
  if (!settings.passes.contains(LayerPass::decode)) attention.page_size = attention.queries = 0;
  if (settings.distinct_passes().size() > 1)
    refuse("this backward pass is two; use --pass input_gradient or weight_gradient");
  return loaded;
}

}  // namespace maskforge::cli
