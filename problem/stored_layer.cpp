#include "problem/stored_layer.h"

#include <algorithm>
#include <array>
#include <cmath>

#include "problem/limits.h"

namespace maskforge {
namespace {

using Entry = Checkpoint::Entry;

constexpr std::array<std::string_view, 4> kSuffixes{"_shape", "_row_start", "_columns", "_gates"};

std::vector<i64> read_integers(const Checkpoint& checkpoint, const std::string& name, i64 count) {
  const Entry* const entry = checkpoint.named(name);
  if (entry == nullptr) refuse("the tensor {} is missing", excerpt(name));
  return entry->visit([&](const ArrayView& array) {
    if (!array.scalar.is_integer() || array.shape != std::vector{count}) {
      refuse("{} must be {} integers, but is {} of {}", excerpt(name), count,
             shape_text(array.shape), entry->tensor.type);
    }
    std::vector<i64> numbers(count);
    for (i64 i = 0; i < count; ++i) {
      if (std::abs(array[i]) > kMaxBlocks) refuse("{} holds {}", excerpt(name), array[i]);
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

  const std::vector<i64> row_start =
      read_integers(checkpoint, values.name + "_row_start", grid_of(shape, block).rows + 1);
  const std::vector<i64> columns = read_integers(checkpoint, values.name + "_columns", capacity);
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
  return StoredLayer(entry, gates,
                     Mask(shape, block, row_start, {columns.begin(), columns.begin() + blocks}));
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
      for (i64 i = 0; i < mask_.blocks(); ++i) gates[i] = array[i];
    });
  }
  const i64 area = mask_.block().rows * mask_.block().cols;
  matrix.values.resize(matrix.columns.size());
  values_->visit([&](const ArrayView& array) {
    visit_block_places(matrix, mask_, [&](i64 place, i64 entry) {
      const double value = array[place] * gates[place / area];
      if (!std::isfinite(value)) refuse("block {} holds {}", place / area, value);
      matrix.values[entry] = value;
    });
  });
  return matrix;
}

}  // namespace maskforge
