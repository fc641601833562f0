#include "problem/manifest.h"

#include <fmt/format.h>

#include <charconv>
#include <map>

#include "problem/assembly.h"
#include "problem/checkpoint.h"
#include "problem/formats/json.h"
#include "problem/limits.h"
#include "problem/matrix_file.h"
#include "problem/target.h"

namespace maskforge {
namespace fs = std::filesystem;
namespace {

using Kind = JsonValue::Kind;

constexpr std::string_view kSettingKeys =
    "block, grid, transpose, op, dtype, bias, activation, residual, sm_limit, threads, tf32, live, "
    "f32_gradient, "
    "compact, layouts, batches";

[[noreturn]] void reject_key(const JsonValue& member, std::string_view known) {
  refuse("unknown key {}; use {}", excerpt(member.key()), known);
}

Shape parse_block(const JsonValue& value) {
  if (value.kind() == Kind::integer) {
    const i64 side = value.integer(1, kMaxDimension);
    return {side, side};
  }
  if (value.kind() != Kind::array || value.items().size() != 2) {
    value.reject("[rows, columns] or one whole number for both");
  }
  return {value.items()[0].integer(1, kMaxDimension), value.items()[1].integer(1, kMaxDimension)};
}

Range parse_range(const JsonValue& value) {
  if (value.kind() != Kind::array || value.items().size() != 2) value.reject("[begin, end]");
  const i64 begin = value.items()[0].integer(0, kMaxDimension - 1);
  return {begin, value.items()[1].integer(begin + 1, kMaxDimension)};
}

std::vector<i64> parse_batches(const JsonValue& value) {
  std::vector<i64> batches;
  for (const JsonValue& batch : value.items()) batches.push_back(batch.integer(1, kMaxTuningBatch));
  return buckets(batches);
}

// Returns whether the member is a setting.
bool apply_setting(const JsonValue& value, LayerSettings& settings) {
  const std::string& key = value.key();
  if (key == "block") {
    settings.load.block = parse_block(value);
  } else if (key == "grid") {
    settings.load.grid = value.boolean();
  } else if (key == "transpose") {
    settings.load.transpose = value.boolean();
  } else if (key == "op") {
    if (value.string() != Linear::kName) value.reject(excerpt(Linear::kName));
  } else if (key == "dtype") {
    settings.dtype = parse_name<DType>(value.string());
  } else if (key == "bias") {
    settings.parameters.bias = value.boolean();
  } else if (key == "activation") {
    settings.parameters.activation = parse_name<Activation>(value.string());
  } else if (key == "residual") {
    settings.parameters.residual = value.boolean();
  } else if (key == "sm_limit") {
    settings.parameters.sm_limit = static_cast<int>(value.integer(0, 65536));
  } else if (key == "threads") {
    settings.parameters.threads = static_cast<int>(value.integer(0, kMaxThreads));
  } else if (key == "live") {
    settings.parameters.live = value.boolean();
  } else if (key == "f32_gradient") {
    settings.parameters.f32_gradient = value.boolean();
  } else if (key == "tf32") {
    settings.parameters.tf32 = value.boolean();
  } else if (key == "compact") {
    settings.compact = value.boolean();
  } else if (key == "layouts") {
    settings.layouts = static_cast<int>(value.integer(1, 2));
  } else if (key == "batches") {
    settings.batches = parse_batches(value);
  } else {
    return false;
  }
  return true;
}

// Returns whether the member describes a part.
bool apply_to_part(const JsonValue& value, LayerPart& part) {
  if (value.key() == "file") {
    part.file = value.string();
  } else if (value.key() == "rows" || value.key() == "cols") {
    (value.key() == "rows" ? part.rows : part.cols) = parse_range(value);
  } else {
    return false;
  }
  return true;
}

LayerPart parse_part(const JsonValue& value, bool transpose) {
  if (value.kind() == Kind::string) return {value.string(), transpose};
  LayerPart part{.transpose = transpose};
  for (const JsonValue& member : value.members()) {
    if (member.key() == "transpose") {
      part.transpose = member.boolean();
    } else if (!apply_to_part(member, part)) {
      reject_key(member, "file, rows, cols, transpose");
    }
  }
  return part;
}

void check_pairing(const JsonValue& layer, std::string_view key, std::string_view needed) {
  if (layer.find(key) != nullptr && layer.find(needed) == nullptr)
    refuse("'{}' needs '{}'", key, needed);
}

ManifestLayer parse_layer(const JsonValue& value, const fs::path& folder,
                          const LayerSettings& defaults) {
  ManifestLayer layer{.settings = defaults};
  LayerPart whole;
  for (const JsonValue& member : value.members()) {
    const std::string& key = member.key();
    if (key == "name") {
      layer.name = member.string();
    } else if (key == "shards") {
      layer.shards = member.integer(1, kMaxShards);
    } else if (key == "shard_axis" || key == "concat_axis") {
      (key == "shard_axis" ? layer.shard_axis : layer.concat_axis) =
          parse_name<Axis>(member.string());
    } else if (key != "concat" && !apply_to_part(member, whole) &&
               !apply_setting(member, layer.settings)) {
      reject_key(member,
                 fmt::format("name, file, rows, cols, concat, concat_axis, shards, shard_axis, {}",
                             kSettingKeys));
    }
  }
  const JsonValue* const concat = value.find("concat");
  if ((concat == nullptr) == (value.find("file") == nullptr))
    refuse("give either 'file' or 'concat'");
  check_pairing(value, "rows", "file");
  check_pairing(value, "cols", "file");
  check_pairing(value, "concat_axis", "concat");
  check_pairing(value, "concat", "name");
  check_pairing(value, "shard_axis", "shards");
  if (layer.settings.load.grid && !layer.settings.load.block) refuse("'grid' needs 'block'");

  whole.transpose = layer.settings.load.transpose;
  if (concat == nullptr) {
    layer.parts = {whole};
  } else {
    for (const JsonValue& part : concat->items())
      layer.parts.push_back(parse_part(part, whole.transpose));
    if (layer.parts.empty()) concat->reject("one part or more");
  }
  if (layer.name.empty()) {
    const std::string& file = layer.parts.front().file.native();
    const std::size_t colon = file.find(':');
    layer.name = colon == std::string::npos ? matrix_stem(file) : file.substr(colon + 1);
  }
  for (LayerPart& part : layer.parts) {
    if (part.file.empty()) refuse("a part has no 'file'");
    part.file = folder / part.file;
  }
  return layer;
}

// `places` has the place of each layer by its name.
void check_no_shard_name(std::string_view name, const std::vector<ManifestLayer>& layers,
                         const std::map<std::string, std::size_t, std::less<>>& places) {
  const std::size_t slash = name.rfind('/');
  const auto whole = places.find(name.substr(0, slash));
  if (slash == std::string_view::npos || whole == places.end()) return;
  const ManifestLayer& layer = layers[whole->second];
  i64 shard = -1;
  std::from_chars(name.data() + slash + 1, name.data() + name.size(), shard);
  if (shard >= 0 && shard < layer.shards && layer.shard_name(shard) == name) {
    refuse("a shard of the layer {} has the name {} too; give each its own 'name'",
           excerpt(layer.name), excerpt(name));
  }
}

}  // namespace

LinearParameters LayerSettings::typed_parameters() const {
  LinearParameters typed = parameters;
  typed.dtype = dtype.value_or(LinearParameters().dtype);
  return typed;
}

std::string ManifestLayer::shard_name(i64 shard) const {
  return shards == 1 ? name : fmt::format("{}/{}", name, shard);
}

bool is_manifest(const fs::path& path) {
  return lower_case_extension(path) == ".json" && !is_checkpoint(path);
}

std::vector<ManifestLayer> parse_manifest(std::string_view json, const fs::path& folder,
                                          const LayerSettings& base) {
  const JsonValue manifest = JsonValue::parse(json);
  LayerSettings defaults = base;
  for (const JsonValue& member : manifest.members()) {
    if (member.key() == "layers") continue;
    if (member.key() != "defaults") reject_key(member, "defaults, layers");
    for (const JsonValue& setting : member.members()) {
      naming("defaults", [&] {
        if (!apply_setting(setting, defaults)) reject_key(setting, kSettingKeys);
      });
    }
  }
  std::vector<ManifestLayer> layers;
  std::map<std::string, std::size_t, std::less<>> places;
  for (const JsonValue& item : manifest.at("layers").items()) {
    naming(fmt::format("layers[{}]", layers.size()), [&] {
      layers.push_back(parse_layer(item, folder, defaults));
      if (!places.emplace(layers.back().name, layers.size() - 1).second) {
        refuse("an earlier layer has the name {} too; give each its own 'name'",
               excerpt(layers.back().name));
      }
    });
  }
  if (layers.empty()) refuse("the manifest has no layers");
  for (std::size_t i = 0; i < layers.size(); ++i) {
    naming(fmt::format("layers[{}]", i),
           [&] { check_no_shard_name(layers[i].name, layers, places); });
  }
  return layers;
}

}  // namespace maskforge
