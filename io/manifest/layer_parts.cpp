#include "io/manifest/layer_parts.h"

#include <algorithm>
#include <numeric>

#include "io/matrix_file.h"
#include "problem/mask/assembly.h"

namespace maskforge {
namespace {

// Appends a row's entries in a range of columns to the last row of `to`, from column `shift` on.
void append_entries(const Matrix& from, i64 row, Range cols, i64 shift, Matrix& to) {
  const auto columns = from.pattern().row(row);
  const auto end = std::ranges::lower_bound(columns, cols.end);
  for (auto col = std::ranges::lower_bound(columns, cols.begin); col != end; ++col) {
    to.columns.push_back(static_cast<i32>(*col - cols.begin + shift));
    const i64 entry = from.row_start[row] + (col - columns.begin());
    if (!from.values.empty()) to.values.push_back(from.values[entry]);
  }
}

// Of a matrix that holds the values of all the parts as they are.
Traits joined_traits(const std::vector<Matrix>& parts) {
  Traits traits{.dtype = parts.front().traits.dtype};
  for (const Matrix& part : parts) {
    if (part.traits.dtype != traits.dtype) traits.dtype = DType::f64;
    traits.weighted |= part.traits.weighted;
  }
  return traits;
}

i64 length_of(Range range) { return range.end - range.begin; }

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
    const Shape fitted = fit_to_cuts(common);
    settings.load.block = fitted;
    notes_.push_back("detected blocks of " + to_string(common));
    if (fitted != common) notes_.back() += ", which the cuts and joints make " + to_string(fitted);
  }
}

// The elements that an entry of a file stands for.
Shape LayerParts::unit() const {
  return settings().load.grid ? *settings().load.block : Shape{1, 1};
}

Shape LayerParts::extent(std::size_t part) const {
  return {matrices_[part].shape.rows * unit().rows, matrices_[part].shape.cols * unit().cols};
}

LayerParts::Window LayerParts::window(std::size_t part, i64 shard) const {
  const LayerPart& source = layer_.parts[part];
  const Shape shape = extent(part);
  Window window{source.rows.value_or(Range{0, shape.rows}),
                source.cols.value_or(Range{0, shape.cols})};
  naming_file(source.file, [&] {
    check_range(shape, Axis::rows, window.rows);
    check_range(shape, Axis::cols, window.cols);
    const i64 length = length_of(window.along(layer_.shard_axis));
    if (length % layer_.shards == 0) return;
    refuse("{} {} do not make {} equal shards", length, name_of(layer_.shard_axis), layer_.shards);
  });
  Range& cut = window.along(layer_.shard_axis);
  const i64 share = length_of(cut) / layer_.shards;
  cut = {cut.begin + shard * share, cut.begin + (shard + 1) * share};
  return window;
}

Shape LayerParts::fit_to_cuts(Shape block) const {
  for (std::size_t part = 0; part < matrices_.size(); ++part) {
    // Shards are equal, so the first one has all the steps.
    Window first = window(part, 0);
    for (const Axis axis : {Axis::rows, Axis::cols}) {
      i64& side = axis == Axis::rows ? block.rows : block.cols;
      const Range range = first.along(axis);
      const bool joint = axis == layer_.concat_axis && part + 1 < matrices_.size();
      side = std::gcd(side, range.begin);
      if (joint || range.end != along(axis, extent(part))) side = std::gcd(side, range.end);
    }
  }
  return block;
}

std::vector<Mask> LayerParts::masks() const {
  std::vector<std::vector<Mask>> slices(layer_.shards);
  const Axis first = layer_.shard_axis;
  const Axis second = first == Axis::rows ? Axis::cols : Axis::rows;
  for (std::size_t part = 0; part < matrices_.size(); ++part) {
    const std::filesystem::path& file = layer_.parts[part].file;
    const Mask whole = naming_file(file, [&] { return mask_of(matrices_[part], settings().load); });
    for (i64 shard = 0; shard < layer_.shards; ++shard) {
      Window cut = window(part, shard);
      slices[shard].push_back(naming_file(file, [&] {
        return whole.slice(first, cut.along(first)).slice(second, cut.along(second));
      }));
    }
  }
  std::vector<Mask> shards;
  shards.reserve(slices.size());
  for (const std::vector<Mask>& parts : slices) {
    shards.push_back(parts.size() == 1 ? parts.front() : Mask::concat(parts, layer_.concat_axis));
  }
  return shards;
}

Matrix LayerParts::entries(i64 shard) const {
  const Shape step = unit();
  std::vector<Window> windows;
  for (std::size_t part = 0; part < matrices_.size(); ++part) {
    const Window cut = window(part, shard);
    windows.push_back({{cut.rows.begin / step.rows, cut.rows.end / step.rows},
                       {cut.cols.begin / step.cols, cut.cols.end / step.cols}});
  }
  Matrix joined{.traits = joined_traits(matrices_)};
  const std::size_t side_by_side = layer_.concat_axis == Axis::cols ? windows.size() : 1;
  for (std::size_t first = 0; first < windows.size(); first += side_by_side) {
    for (i64 row = 0; row < length_of(windows[first].rows); ++row) {
      i64 width = 0;
      for (std::size_t part = first; part < first + side_by_side; ++part) {
        const Window& cut = windows[part];
        append_entries(matrices_[part], cut.rows.begin + row, cut.cols, width, joined);
        width += length_of(cut.cols);
      }
      joined.row_start.push_back(std::ssize(joined.columns));
      joined.shape = {joined.shape.rows + 1, width};
    }
  }
  return joined;
}

}  // namespace maskforge
