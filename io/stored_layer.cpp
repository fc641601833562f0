#include "io/stored_layer.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <numeric>

#include "base/limits.h"
#include "base/names.h"
#include "problem/mask/assembly.h"

namespace maskforge {
namespace {

using Entry = Checkpoint::Entry;

constexpr std::array<std::string_view, 9> kSuffixes{"_shape",  "_row_start",   "_columns",
                                                    "_gates",  "_format",      "_codes",
                                                    "_scales", "_zero_points", "_window"};

std::vector<i64> read_integers(const Checkpoint& checkpoint, const std::string& name, i64 count) {
  // A place in the largest grid, as the columns of a layer with slots give it.
  constexpr i64 kMin = -1 - kMaxDimension * kMaxDimension;
  const Entry* const entry = checkpoint.named(name);
  if (entry == nullptr) refuse("the tensor {} is missing", excerpt(name));
  return entry->visit([&](const ArrayView& array) {
    if (!array.scalar.is_integer() || array.shape != std::vector{count}) {
      refuse("{} must be {} integers, but is {} of {}", excerpt(name), count,
             shape_text(array.shape), entry->tensor.type);
    }
    std::vector<i64> numbers(count);
    for (i64 i = 0; i < count; ++i) {
      if (array[i] < kMin || array[i] > kMaxBlocks) refuse("{} holds {}", excerpt(name), array[i]);
      numbers[i] = static_cast<i64>(array[i]);
    }
    return numbers;
  });
}

void check_real_type(const Tensor& tensor) {
  if (!tensor.scalar || !tensor.scalar->dtype()) {
    refuse("{} is {}, but must be F16, BF16, F32 or F64", excerpt(tensor.name),
           excerpt(tensor.type));
  }
}

StoredLayer::Format read_format(const Checkpoint& checkpoint, const std::string& name, Shape block,
                                Shape shape) {
  const std::vector<i64> numbers = read_integers(checkpoint, name, 9);
  const auto field = [&](int index, const char* what, i64 least, i64 most) {
    if (numbers[index] < least || numbers[index] > most) {
      refuse("{} has {} for {}, which must be from {} to {}", excerpt(name), numbers[index], what,
             least, most);
    }
    return static_cast<int>(numbers[index]);
  };
  field(0, "the block's rows", block.rows, block.rows);
  field(1, "the block's columns", block.cols, block.cols);
  const StoredLayer::Format format{
      .rows = field(2, "the rows", 1, shape.rows),
      .experts = field(3, "the experts", 0, kMaxExperts),
      .gated = field(4, "the gate", 0, 1) == 1,
      .quantization = Quantization{field(5, "the quantization", 0,
                                         std::ssize(Names<Quantization>::kNames) - 1)},
      .group = field(6, "the group", 0, kMaxDimension),
      .activation =
          Activation{field(7, "the activation", 0, std::ssize(Names<Activation>::kNames) - 1)},
      .fp8_output = field(8, "FP8 output", 0, 1) == 1};
  const bool is_stack = format.gated || format.experts > 0;
  if (shape.rows !=
      (is_stack ? format.matrices() * round_up(format.rows, block.rows) : format.rows)) {
    refuse("{} has {} matrices of {} rows, but the shape has {} rows", excerpt(name),
           format.matrices(), format.rows, shape.rows);
  }
  if (format.quantization != Quantization::none && format.quantization != Quantization::fp8)
    field(6, "the group", 8, kMaxDimension);
  return format;
}

// The stored blocks, in BSR order.
struct Blocks {
  std::vector<i32> columns;
  std::vector<i32> slots;
};

Blocks blocks_in_order(const std::string& name, std::span<const i64> columns) {
  Blocks blocks;
  for (const i64 column : columns) {
    if (column < 0)
      refuse("{} holds {} among columns that are not negative", excerpt(name), column);
    blocks.slots.push_back(static_cast<i32>(blocks.columns.size()));
    blocks.columns.push_back(static_cast<i32>(column));
  }
  return blocks;
}

// A slot's entry is -1 if it is spare, and else -2 less its block's place in the grid.
Blocks blocks_in_slots(const std::string& name, std::span<const i64> entries, Shape grid,
                       std::span<const i64> row_start) {
  std::vector<std::pair<i64, i32>> held;  // place and slot
  for (i32 slot = 0; slot < std::ssize(entries); ++slot) {
    const i64 place = -2 - entries[slot];
    if (entries[slot] >= 0 || place >= grid.rows * grid.cols) {
      refuse("{} names each slot's block, and so must be from {} to -1, but slot {} has {}",
             excerpt(name), -1 - grid.rows * grid.cols, slot, entries[slot]);
    }
    if (place >= 0) held.emplace_back(place, slot);
  }
  std::ranges::sort(held);
  Blocks blocks;
  std::vector<i64> starts(grid.rows + 1);
  for (std::size_t i = 0; i < held.size(); ++i) {
    const auto [place, slot] = held[i];
    if (i > 0 && held[i - 1].first == place) {
      refuse("{} has block ({}, {}) in both slot {} and slot {}", excerpt(name), place / grid.cols,
             place % grid.cols, held[i - 1].second, slot);
    }
    ++starts[place / grid.cols + 1];
    blocks.columns.push_back(static_cast<i32>(place % grid.cols));
    blocks.slots.push_back(slot);
  }
  std::partial_sum(starts.begin(), starts.end(), starts.begin());
  if (const auto [own, given] = std::ranges::mismatch(starts, row_start); own != starts.end()) {
    refuse("{} has {} blocks before block row {}, but the row starts say {}", excerpt(name), *own,
           own - starts.begin(), *given);
  }
  return blocks;
}

}  // namespace

std::optional<StoredLayer> StoredLayer::of(const Checkpoint& checkpoint, const Entry& entry) {
  if (!checkpoint.holds_blocks(entry)) return std::nullopt;
  const Tensor& values = entry.tensor;
  check_real_type(values);
  // A quantized layer's values are no blocks, and only tell its type and its block.
  const Entry* const codes = checkpoint.named(values.name + "_codes");
  const bool has_codes = codes != nullptr && !codes->tensor.shape.empty();
  const i64 capacity = (has_codes ? codes->tensor : values).shape[0];
  const Shape block{values.shape[1], values.shape[2]};
  const std::vector<i64> sides = read_integers(checkpoint, values.name + "_shape", 2);
  const Shape shape{sides[0], sides[1]};
  check_extent("block", block);
  check_extent("shape", shape);
  check_stored_values(capacity, block);

  const Shape grid = grid_of(shape, block);
  const std::vector<i64> row_start =
      read_integers(checkpoint, values.name + "_row_start", grid.rows + 1);
  const std::string columns_name = values.name + "_columns";
  const std::vector<i64> columns = read_integers(checkpoint, columns_name, capacity);
  const i64 blocks = row_start.back();
  if (blocks < 0 || blocks > capacity) {
    refuse("the row starts end at {}, but there is room for {} blocks", blocks, capacity);
  }
  std::optional<Format> format;
  if (codes != nullptr || checkpoint.named(values.name + "_format") != nullptr)
    format = read_format(checkpoint, values.name + "_format", block, shape);
  Blocks stored = capacity > 0 && columns.front() < 0
                      ? blocks_in_slots(columns_name, columns, grid, row_start)
                      : blocks_in_order(columns_name, std::span(columns).first(blocks));
  StoredLayer layer(checkpoint, entry, Mask(shape, block, row_start, std::move(stored.columns)),
                    std::move(stored.slots), format);
  layer.check_companions(capacity);
  return layer;
}

const Entry* StoredLayer::companion(const std::string& suffix) const {
  return checkpoint_->named(values_->tensor.name + suffix);
}

void StoredLayer::check_companions(i64 capacity) const {
  const auto check = [&](const char* suffix, std::string_view type, const std::vector<i64>& shape) {
    const Entry* const entry = companion(suffix);
    const std::string name = values_->tensor.name + suffix;
    if (entry == nullptr) refuse("the tensor {} is missing", excerpt(name));
    if (entry->tensor.type != type || entry->tensor.shape != shape) {
      refuse("{} is {} of {}, but must be {} of {}", excerpt(name), shape_text(entry->tensor.shape),
             excerpt(entry->tensor.type), shape_text(shape), type);
    }
  };
  const Entry* const gates = companion("_gates");
  if (gates != nullptr) {
    check_real_type(gates->tensor);
    if (gates->tensor.shape != std::vector{capacity}) {
      refuse("the gates are {}, but must be ({})", shape_text(gates->tensor.shape), capacity);
    }
  }
  if (!format_ || !is_quantized()) {
    if (companion("_codes") != nullptr) refuse("there are codes, but the format has none");
    return;
  }
  if (gates != nullptr || !std::ranges::is_sorted(slots_) || values_->tensor.shape[0] != 0)
    refuse("a quantized layer has its codes in BSR order, and neither values nor gates");
  const auto [height, width] = mask_.block();
  const Quantization kind = format_->quantization;
  check("_codes", "U8",
        {mask_.blocks(), height, kind == Quantization::int4 ? ceil_div(width, i64{2}) : width});
  std::vector<i64> scales{mask_.blocks()};
  if (kind != Quantization::fp8)
    scales = {mask_.shape().rows, ceil_div(mask_.shape().cols, i64{format_->group})};
  check("_scales", "F32", scales);
  if (companion("_zero_points") != nullptr) check("_zero_points", "U8", scales);
}

QuantizedValues StoredLayer::quantized_values() const {
  const Format format = format_.value_or(Format{});
  const auto [height, width] = mask_.block();
  QuantizedValues values{format.quantization, format.group, {mask_.blocks(), height, width}};
  companion("_codes")->visit([&](const ArrayView& array) {
    if (format.quantization != Quantization::int4)
      return values.codes.assign(array.data.begin(), array.data.end());
    const i64 pitch = array.shape[2];
    for (i64 row = 0; row < array.shape[0] * array.shape[1]; ++row) {
      for (i64 col = 0; col < mask_.block().cols; ++col)
        values.codes.push_back(array.data[row * pitch + col / 2] >> (col % 2 * 4) & 15);
    }
  });
  companion("_scales")->visit([&](const ArrayView& array) {
    for (i64 i = 0; i < array.size(); ++i) values.scales.push_back(static_cast<float>(array[i]));
  });
  if (const Entry* const zero_points = companion("_zero_points")) {
    zero_points->visit([&](const ArrayView& array) {
      values.zero_points.assign(array.data.begin(), array.data.end());
    });
  }
  return values;
}

void StoredLayer::describe(std::vector<Mask>& masks, LayerSpec& spec) const {
  LinearParameters& linear = spec.linear;
  if (!format_) return;
  // In training, a gated layer is one plain product.
  if (linear.live && format_->gated && format_->experts == 0 && !is_quantized()) return;
  const Format& format = *format_;
  spec.op = format.experts > 0 ? LayerKind::experts
            : format.gated     ? LayerKind::gated
                               : LayerKind::linear;
  linear.live = false;
  linear.gated = format.gated && format.experts > 0;
  linear.quantization = format.quantization;
  linear.group = format.group;
  linear.zero_points = companion("_zero_points") != nullptr;
  linear.activation = format.activation;
  linear.fp8_output = format.fp8_output;
  masks.clear();
  const i64 height = round_up(format.rows, mask_.block().rows);
  for (i64 first = 0; first < mask_.shape().rows; first += height) {
    const Range rows{first, std::min(first + height, mask_.shape().rows)};
    const Mask part = slice_blocks(mask_, Axis::rows, rows).mask;
    masks.emplace_back(Shape{format.rows, part.shape().cols}, part.block(),
                       std::vector(part.row_start().begin(), part.row_start().end()),
                       std::vector(part.columns().begin(), part.columns().end()));
  }
}

bool StoredLayer::is_companion(const Checkpoint& checkpoint, const Entry& entry) {
  const std::string& name = entry.tensor.name;
  return std::ranges::any_of(kSuffixes, [&](std::string_view suffix) {
    if (!name.ends_with(suffix)) return false;
    const Entry* const values = checkpoint.named(name.substr(0, name.size() - suffix.size()));
    return values != nullptr && checkpoint.holds_blocks(*values);
  });
}

Matrix StoredLayer::nonzeros() const {
  const Matrix all = to_matrix(Content::pattern);
  const i64 area = mask_.block().rows * mask_.block().cols;
  std::vector<bool> is_nonzero(all.columns.size());
  values_->visit([&](const ArrayView& array) {
    visit_block_places(all, mask_, [&](i64 place, i64 entry) {
      is_nonzero[entry] = array[slots_[place / area] * area + place % area] != 0;
    });
  });
  Matrix kept{.shape = all.shape};
  for (i64 row = 0; row < all.shape.rows; ++row) {
    for (i64 entry = all.row_start[row]; entry < all.row_start[row + 1]; ++entry) {
      if (is_nonzero[entry]) kept.columns.push_back(all.columns[entry]);
    }
    kept.row_start.push_back(std::ssize(kept.columns));
  }
  return kept;
}

Matrix StoredLayer::to_matrix(Content content) const {
  Matrix matrix = matrix_of(mask_, false);
  matrix.traits.dtype = values_->tensor.scalar->dtype();
  matrix.traits.weighted = true;
  if (content == Content::pattern) return matrix;

  matrix.values.resize(matrix.columns.size());
  if (is_quantized()) {
    const std::vector<float> values =
        dequantize(mask_, quantized_values(), matrix.traits.dtype.value_or(DType::f32));
    visit_block_places(matrix, mask_,
                       [&](i64 place, i64 entry) { matrix.values[entry] = values[place]; });
    return matrix;
  }
  std::vector<double> gates(mask_.blocks(), 1);
  if (const Entry* const stored = companion("_gates")) {
    stored->visit([&](const ArrayView& array) {
      for (i64 i = 0; i < mask_.blocks(); ++i) gates[i] = array[slots_[i]];
    });
  }
  const i64 area = mask_.block().rows * mask_.block().cols;
  values_->visit([&](const ArrayView& array) {
    visit_block_places(matrix, mask_, [&](i64 place, i64 entry) {
      const i64 slot = slots_[place / area];
      const double value = array[slot * area + place % area] * gates[place / area];
      if (!std::isfinite(value)) refuse("block {} holds {}", slot, value);
      matrix.values[entry] = value;
    });
  });
  return matrix;
}

}  // namespace maskforge
