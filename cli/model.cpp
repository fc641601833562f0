#include "cli/model.h"

#include <algorithm>
#include <cstring>
#include <map>
#include <set>

#include "base/dtype.h"
#include "io/checkpoint.h"
#include "io/formats/npy.h"
#include "io/formats/npz.h"
#include "io/formats/pickle.h"
#include "io/matrix_file.h"
#include "io/stored_layer.h"
#include "problem/weights/fine.h"

namespace maskforge::cli {
namespace fs = std::filesystem;
namespace {

std::vector<fs::path> files_below(const fs::path& folder) {
  std::vector<fs::path> files;
  try {
    for (auto entry = fs::recursive_directory_iterator(folder); entry != end(entry); ++entry) {
      if (entry->path().filename().string().starts_with('.')) {
        entry.disable_recursion_pending();
      } else if (!entry->is_directory()) {
        files.push_back(entry->path());
      }
    }
  } catch (const fs::filesystem_error& error) {
    refuse("cannot read the folder {}: {}", shown(folder), error.code().message());
  }
  std::ranges::sort(files, [](const fs::path& a, const fs::path& b) {
    return ::strverscmp(a.c_str(), b.c_str()) < 0;
  });
  return files;
}

// The index of pickled shards is no checkpoint that can be read.
bool is_pickled(const fs::path& file) {
  return has_pickle_extension(is_checkpoint(file) ? file.stem().stem() : file);
}

constexpr const char* kAllZeros = "it has no value but zero";
constexpr const char* kConvolution =
    "it is a convolution, and a checkpoint has no image size; tune it with maskforge.torch.tune, "
    "a manifest, or as FILE:NAME with --op conv";

// Why the values of a NumPy file's one array are no weights. Refuses a damaged file.
std::optional<std::string> why_no_weights(const fs::path& path) {
  const MappedFile file(path);
  return naming_file(path, [&]() -> std::optional<std::string> {
    ByteView bytes = file.bytes();
    Bytes unpacked;
    if (is_zip(bytes)) {
      const ZipDirectory archive = parse_zip(bytes);
      if (archive.size() != 1) return std::nullopt;
      const ZipMember& member = archive.begin()->second;
      member.verify();
      unpacked = member.read(member.size);
      bytes = unpacked;
    }
    if (!is_npy(bytes)) return std::nullopt;
    const ArrayView view = parse_npy(bytes);
    try {
      view.to_matrix(Content::pattern);
    } catch (const InputError& error) {
      return error.what();
    }
    return std::nullopt;
  });
}

struct Found {
  fs::path file;
  Checkpoint checkpoint;
};

// Indexes come first, so that their shards are not taken again.
std::vector<Found> checkpoints_among(const std::vector<fs::path>& files) {
  std::vector<Found> found;
  std::set<fs::path> covered;
  for (const std::string_view extension : {".json", ".safetensors"}) {
    for (const fs::path& file : files) {
      if (lower_case_extension(file) != extension || !is_checkpoint(file) || is_pickled(file) ||
          covered.contains(file.lexically_normal())) {
        continue;
      }
      found.push_back({file, Checkpoint(file)});
      for (const auto& entry : found.back().checkpoint.entries())
        covered.insert(entry.file.lexically_normal());
    }
  }
  return found;
}

// Whether PREFIXweight has a PREFIXbias beside it.
bool has_bias(const Checkpoint& checkpoint, const std::string& name) {
  constexpr std::string_view kWeight = "weight";
  return name.ends_with(kWeight) &&
         checkpoint.named(name.substr(0, name.size() - kWeight.size()) + "bias") != nullptr;
}

// Whether kernels could skip zeros within the layer's blocks, of which the user has said nothing.
bool may_promise_zeros(const LayerSettings& settings) {
  const LinearParameters& linear = settings.linear;
  return settings.packs_weights() && settings.dtype && size_of(*settings.dtype) == 2 &&
         linear.quantization == Quantization::none && !linear.keep_layout &&
         !linear.promises_zeros();
}

void promise_zeros(const std::string& path, const PatternView& nonzeros, Layer& layer) {
  const ZeroPattern found = zero_pattern_of(nonzeros, layer.masks);
  static_cast<ZeroPattern&>(layer.settings.linear) = found;
  if (!found.promises_zeros()) return;
  print_note(path, fmt::format("detected {} within blocks of {}",
                               found.two_of_four
                                   ? "two_of_four"
                                   : fmt::format("nonzero_percent = {}", found.nonzero_percent),
                               to_string(layer.masks.front().block())));
}

class ModelLoader {
 public:
  ModelLoader(const LayerSettings& settings, double max_density)
      : settings_(settings), max_density_(max_density) {}

  Model model;

  void add_path(const fs::path& path) {
    std::error_code ignored;
    const Source source(path);
    if (fs::is_directory(path, ignored)) {
      add_folder(path);
    } else if (is_manifest(source.file)) {
      std::ranges::move(load_manifest(path, settings_), std::back_inserter(model.layers));
    } else if (is_checkpoint(source.file) && !source.name) {
      add_checkpoint(Checkpoint(path), "");
    } else {
      model.layers.push_back(
          layer_of(path, read_matrix(path, settings_.load, Content::pattern), settings_));
    }
  }

 private:
  void skip(const std::string& name, const std::string& reason) {
    print_note("skipped " + name, reason);
    model.skipped.push_back({name, reason});
  }

  void add_folder(const fs::path& folder) {
    const std::vector<fs::path> files = files_below(folder);
    const std::size_t known = model.layers.size();
    const std::vector<Found> checkpoints = checkpoints_among(files);
    for (const auto& [file, checkpoint] : checkpoints) {
      add_checkpoint(checkpoint,
                     checkpoints.size() == 1 ? "" : file.lexically_relative(folder).string() + ":");
    }
    // A model's folder has text files, such as vocab.txt, that are no masks.
    std::set<fs::path> model_folders;
    std::map<fs::path, int> stems;
    for (const fs::path& file : files) {
      if (is_checkpoint(file) || is_pickled(file)) model_folders.insert(file.parent_path());
      const fs::path name = file.lexically_relative(folder);
      if (is_matrix_file(file)) ++stems[name.parent_path() / matrix_stem(name)];
    }
    for (const fs::path& file : files) {
      const fs::path name = file.lexically_relative(folder);
      if (is_pickled(file)) {
        skip(name, "it belongs to a pickle, which is never read");
      } else if (is_matrix_file(file)) {
        // Files that differ only in their extension keep it.
        const fs::path stem = name.parent_path() / matrix_stem(name);
        const std::optional<std::string> reason = add_file(
            file, stems[stem] > 1 ? name : stem, model_folders.contains(file.parent_path()));
        if (reason) skip(name, *reason);
      }
    }
    if (model.layers.size() == known && checkpoints.empty()) {
      const bool pickles = std::ranges::any_of(files, is_pickled);
      refuse("the folder {} has no mask files{}{}", shown(folder), pickles ? "; " : "",
             pickles ? kPickleAdvice : "");
    }
  }

  // Adds a folder's file as a layer, or says why not.
  std::optional<std::string> add_file(const fs::path& file, const std::string& name,
                                      bool beside_model) {
    if (std::optional<std::string> reason = why_no_matrix(file)) return reason;
    try {
      Matrix matrix = read_matrix(file, settings_.load, Content::pattern);
      if (matrix.columns.empty()) return kAllZeros;
      model.layers.push_back(layer_of(file, std::move(matrix), settings_));
      model.layers.back().name = name;
      return std::nullopt;
    } catch (const InputError& error) {
      if (std::optional<std::string> reason = why_no_weights(file)) return reason;
      if (lower_case_extension(file) != ".txt" || !beside_model) throw;
      return fmt::format("it is a model's text file and no mask: {}", error.what());
    }
  }

  void add_checkpoint(const Checkpoint& checkpoint, const std::string& prefix) {
    for (const Checkpoint::Entry& entry : checkpoint.entries()) {
      const Tensor& tensor = entry.tensor;
      const std::string name = prefix + tensor.name;
      const std::string path = entry.file.string() + ":" + tensor.name;
      if (StoredLayer::is_companion(checkpoint, entry)) continue;
      if (checkpoint.holds_blocks(entry) && checkpoint.named(tensor.name + "_window") != nullptr) {
        skip(name, kConvolution);
      } else if (const auto stored =
                     naming(path, [&] { return StoredLayer::of(checkpoint, entry); })) {
        model.layers.push_back(layer_from(path, name, stored->to_matrix(Content::pattern)));
        model.layers.back().settings.linear.bias |= has_bias(checkpoint, tensor.name);
        stored->describe(model.layers.back().masks, model.layers.back().settings);
        if (may_promise_zeros(model.layers.back().settings) && !settings_.load.transpose)
          promise_zeros(path, stored->nonzeros().pattern(), model.layers.back());
      } else if (!is_matrix_shape(tensor.shape)) {
        skip(name, fmt::format("its shape {} is no matrix", shape_text(tensor.shape)));
      } else if (!tensor.scalar || tensor.scalar->kind == Scalar::Kind::complex) {
        skip(name, fmt::format("its type {} is not supported", excerpt(tensor.type)));
      } else {
        entry.visit([&](const ArrayView& array) {
          add_if_sparse(path, name, array, has_bias(checkpoint, tensor.name));
        });
      }
    }
  }

  Layer layer_from(const std::string& path, const std::string& name, Matrix matrix) const {
    if (settings_.load.transpose) matrix = transposed(matrix);
    Layer layer = layer_of(path, std::move(matrix), settings_);
    layer.name = name;
    return layer;
  }

  // Scattered non-zeros get blocks of 64, as they do from sparsify.
  Layer layer_of_weights(const std::string& path, const std::string& name, Matrix matrix) const {
    if (settings_.load.transpose) matrix = transposed(matrix);
    LayerSettings own = settings_;
    if (!own.dtype) own.dtype = own_type(matrix, own.load);
    const bool may_promise = may_promise_zeros(own) && !own.load.grid;
    if ((may_promise || own.linear.promises_zeros()) && !own.load.block &&
        is_scattered(matrix.pattern())) {
      const Mask tiles = reblock(matrix.pattern(), {kFineSide, kFineSide});
      if (zero_pattern_of(matrix.pattern(), {&tiles, 1}).promises_zeros())
        own.load.block = tiles.block();
    }
    LoadedLayer layer = layer_of(path, std::move(matrix), own);
    layer.name = name;
    if (may_promise) promise_zeros(path, layer.matrices.front().pattern(), layer);
    return layer;
  }

  void add_if_sparse(const std::string& path, const std::string& name, const ArrayView& array,
                     bool bias) {
    const i64 non_zeros = array.count_non_zeros();
    if (non_zeros == 0) return skip(name, kAllZeros);
    const double share = static_cast<double>(non_zeros) / static_cast<double>(array.size());
    if (share > max_density_) {
      return skip(name,
                  fmt::format("it is dense: {:.1f}% of its values are not zero", 100 * share));
    }
    Matrix matrix;
    try {
      matrix = array.to_matrix(Content::pattern);
    } catch (const InputError& error) {
      // Checkpoints hold buffers too, such as additive attention masks.
      return skip(name, error.what());
    }
    Layer layer = layer_of_weights(path, name, std::move(matrix));
    if (const Mask& mask = layer.masks.front();
        mask.density() > max_density_ && !layer.settings.linear.promises_zeros()) {
      return skip(name, fmt::format("it is dense: {:.1f}% of its blocks of {} are stored",
                                    100 * mask.density(), to_string(mask.block())));
    }
    // The layers that sparsify makes of such weights ask for their bias.
    LinearParameters& linear = layer.settings.linear;
    linear.bias |= bias && linear.promises_zeros();
    model.layers.push_back(std::move(layer));
  }

  const LayerSettings& settings_;
  double max_density_;
};

}  // namespace

Model load_model(std::span<const std::string> paths, const LayerSettings& settings,
                 double max_density) {
  ModelLoader loader(settings, max_density);
  for (const std::string& path : paths) loader.add_path(path);
  if (loader.model.layers.empty()) {
    refuse(
        "there is no sparse layer to tune; see 'mask prune' and --max-density, or name a tensor as "
        "FILE:NAME");
  }
  return std::move(loader.model);
}

}  // namespace maskforge::cli
