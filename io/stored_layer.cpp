#include "io/stored_layer.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <numeric>

#include "base/limits.h"

namespace maskforge {
namespace {

using Entry = Checkpoint::Entry;

constexpr std::array<std::string_view, 4> kSuffixes{"_shape", "_row_start", "_columns", "_gates"};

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
  const i64 capacity = values.shape[0];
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
  const Entry* const gates = checkpoint.named(values.name + "_gates");
  if (gates != nullptr) {
    check_real_type(gates->tensor);
    if (gates->tensor.shape != std::vector{capacity}) {
      refuse("the gates are {}, but must be ({})", shape_text(gates->tensor.shape), capacity);
    }
  }
  Blocks stored = capacity > 0 && columns.front() < 0
                      ? blocks_in_slots(columns_name, columns, grid, row_start)
                      : blocks_in_order(columns_name, std::span(columns).first(blocks));
  return StoredLayer(entry, gates, Mask(shape, block, row_start, std::move(stored.columns)),
                     std::move(stored.slots));
}

bool StoredLayer::is_companion(const Checkpoint& checkpoint, const Entry& entry) {
  const std::string& name = entry.tensor.name;
  return std::ranges::any_of(kSuffixes, [&](std::string_view suffix) {
    if (!name.ends_with(suffix)) return false;
    const Entry* const values = checkpoint.named(name.substr(0, name.size() - suffix.size()));
    return values != nullptr && checkpoint.holds_blocks(*values);
  });
}

Matrix StoredLayer::to_matrix(Content content) const {
  Matrix matrix = matrix_of(mask_, false);
  matrix.traits.dtype = values_->tensor.scalar->dtype();
  matrix.traits.weighted = true;
  if (content == Content::pattern) return matrix;

  std::vector<double> gates(mask_.blocks(), 1);
  if (gates_ != nullptr) {
    gates_->visit([&](const ArrayView& array) {
      for (i64 i = 0; i < mask_.blocks(); ++i) gates[i] = array[slots_[i]];
    });
  }
  const i64 area = mask_.block().rows * mask_.block().cols;
  matrix.values.resize(matrix.columns.size());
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
