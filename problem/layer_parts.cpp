#include "problem/layer_parts.h"

#include <algorithm>
#include <numeric>

#include "problem/assembly.h"
#include "problem/matrix_file.h"

namespace maskforge {
namespace {

Shape shape_of(const Mask& mask) { return mask.shape(); }
Shape shape_of(const SparseMatrix& matrix) { return matrix.mask().shape(); }

template <class Whole>
Whole shard_of(const Whole& whole, const ManifestLayer& layer, i64 shard) {
  const i64 length = along(layer.shard_axis, shape_of(whole));
  if (length % layer.shards != 0) {
    refuse("{} {} do not make {} equal shards", length, name_of(layer.shard_axis), layer.shards);
  }
  const i64 share = length / layer.shards;
  return whole.slice(layer.shard_axis, {shard * share, (shard + 1) * share});
}

// `make` turns a matrix into a Mask or a SparseMatrix.
template <class Make>
auto assemble(const ManifestLayer& layer, std::span<const Matrix> matrices, Make make) {
  using Whole = decltype(make(matrices.front()));
  std::vector<std::vector<Whole>> pieces(layer.shards);
  for (std::size_t i = 0; i < matrices.size(); ++i) {
    const LayerPart& part = layer.parts[i];
    naming_file(part.file, [&] {
      Whole whole = make(matrices[i]);
      if (part.rows) whole = whole.slice(Axis::rows, *part.rows);
      if (part.cols) whole = whole.slice(Axis::cols, *part.cols);
      for (i64 shard = 0; shard < layer.shards; ++shard) {
        pieces[shard].push_back(layer.shards == 1 ? whole : shard_of(whole, layer, shard));
      }
    });
  }
  std::vector<Whole> shards;
  for (const std::vector<Whole>& parts : pieces) {
    shards.push_back(parts.size() == 1 ? parts.front() : Whole::concat(parts, layer.concat_axis));
  }
  return shards;
}

}  // namespace

LayerParts::LayerParts(ManifestLayer layer, Content content) : layer_(std::move(layer)) {
  LayerSettings& settings = layer_.settings;
  Shape common;
  std::optional<DType> found;
  for (const LayerPart& part : layer_.parts) {
    const Matrix& matrix =
        matrices_.emplace_back(read_matrix(part.file, {.transpose = part.transpose}, content));
    for (const std::string& note : matrix.traits.notes)
      notes_.push_back(part.file.string() + ": " + note);
    if (!settings.load.block) {
      const Shape block = own_block(matrix);
      common = {std::gcd(common.rows, block.rows), std::gcd(common.cols, block.cols)};
    }
    const std::optional<DType> type = own_type(matrix, settings.load);
    if (settings.dtype || !type) continue;
    if (found && found != type) {
      refuse("the parts are {} and {}; choose one with 'dtype'", name_of(*found), name_of(*type));
    }
    found = type;
  }
  if (found) settings.dtype = found;
  if (!settings.load.block) {
    settings.load.block = common;
    notes_.push_back("detected blocks of " + to_string(common));
  }
}

DType LayerParts::exact_type() const {
  const std::optional<DType> first = matrices_.front().traits.dtype;
  const auto same = [&](const Matrix& matrix) { return matrix.traits.dtype == first; };
  return first && std::ranges::all_of(matrices_, same) ? *first : DType::f64;
}

std::vector<Mask> LayerParts::masks() const {
  return assemble(layer_, matrices_,
                  [&](const Matrix& matrix) { return mask_of(matrix, settings().load); });
}

std::vector<SparseMatrix> LayerParts::weights() const {
  return assemble(layer_, matrices_, [&](const Matrix& matrix) {
    return weights_of(matrix, mask_of(matrix, settings().load), settings().load.grid, exact_type());
  });
}

}  // namespace maskforge
