// From the paths on a command line to named layers. What a reader passed over or detected is
// reported on standard error.
#pragma once

#include "cli/flags.h"

namespace maskforge::cli {

struct Shard {
  std::string whole;  // the name of the layer that was cut
  i64 index = 0;
};

struct Layer {
  std::string name;
  std::vector<Mask> masks;
  LayerSettings settings;      // with the file's type, unless one was asked for
  std::optional<Shard> shard;  // if all of the layer's shards were loaded

  // What a request for it looks up, one for each pass.
  std::vector<std::shared_ptr<const Operation>> operations_on(const Target& target) const;
  Problem first_problem_on(const Target& target, i64 batch) const;
};

struct LoadedLayer : Layer {
  std::vector<Matrix> matrices;  // for each mask, if they come from files
};

// The paths and flags that describe layers.
struct LayerFlags {
  // `omitted` has the keys of the settings to leave out, and perhaps "shape".
  LayerFlags(const Command& command, const std::string& paths_help, const Words& omitted = {},
             unsigned layer_kinds = kAllKinds);

  LayerSettings settings(const Text& batches = {}) const;

  const Words& paths;
  const Text& shape;
  MaskFlags mask;
  OperationFlags operation;
};

// One layer: MANIFEST:LAYER, or a FILE or FILE:TENSOR for each mask, or a shape. Only with
// `content` does it keep the matrices.
LoadedLayer load_layer(const Words& paths, const Text& shape, const LayerSettings& settings,
                       std::optional<Content> content = {});

// For the commands that show one kernel.
struct ProblemFlags : Command {
  Words omitted;
  const std::string& batch = required("--batch", "M", "The batch; for attention, the sequences");
  const Text& pass = option("--pass", "NAME", all_names<LayerPass>() + "; by default the first");
  LayerFlags layer{*this, "A file or FILE:TENSOR for each of the layer's masks, or MANIFEST:LAYER",
                   omitted};

  // With the settings of the one pass.
  Layer load() const;
};

// Of one matrix. `path` is FILE, FILE:TENSOR or MANIFEST:LAYER.
// A block in `load` beats the manifest's.
LoadedLayer load_matrix(const std::filesystem::path& path, const LoadOptions& load,
                        Content content);

bool names_manifest(const std::string& path);

// `path` names it in messages.
LoadedLayer layer_of(const std::filesystem::path& path, Matrix matrix,
                     const LayerSettings& settings);

// The shards of all of a manifest's layers, or of the one that MANIFEST:LAYER names.
std::vector<Layer> load_manifest(const std::filesystem::path& path, const LayerSettings& settings);

// Refuses, before anything is stored, an operation that is known not to run on the target.
void check_runs_on(const Target& target, const Operation& operation, const std::string& name);

// Says `text` about `subject` on standard error.
void print_note(std::string_view subject, std::string_view text);

}  // namespace maskforge::cli
