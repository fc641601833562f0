#include <fmt/format.h>
#include <fmt/ranges.h>

#include <cmath>

#include "maskforge/sparse_matrix.h"
#include "support/catch.h"
#include "support/scratch.h"
#include "support/training.h"

namespace maskforge::test {
namespace {

struct Tensors {
  Shape shape;
  Shape block;
  std::vector<i64> row_start;
  std::vector<i64> columns;
  std::vector<float> values = {};  // by default, ones
  std::vector<float> gates = {};
  bool narrow = false;  // the columns are I32
};

// Returns the layer's path.
std::string write_layer(const Scratch& scratch, Tensors layer) {
  std::string header;
  std::string data;
  const auto add = [&](const char* name, const char* type, const std::vector<i64>& shape,
                       const auto& values) {
    const std::size_t begin = data.size();
    data += text_of(bytes_of(values));
    header += fmt::format(R"({}"{}":{{"dtype":"{}","shape":[{}],"data_offsets":[{},{}]}})",
                          header.empty() ? "{" : ",", name, type, fmt::join(shape, ","), begin,
                          data.size());
  };
  const i64 capacity = std::ssize(layer.columns);
  layer.values.resize(capacity * layer.block.rows * layer.block.cols, 1);
  add("w_shape", "I64", {2}, std::array{layer.shape.rows, layer.shape.cols});
  add("w_row_start", "I64", {std::ssize(layer.row_start)}, layer.row_start);
  if (layer.narrow) {
    add("w_columns", "I32", {capacity},
        std::vector<i32>(layer.columns.begin(), layer.columns.end()));
  } else {
    add("w_columns", "I64", {capacity}, layer.columns);
  }
  add("w", "F32", {capacity, layer.block.rows, layer.block.cols}, layer.values);
  if (!layer.gates.empty()) add("w_gates", "F32", {capacity}, layer.gates);
  header += "}";
  const std::string length(text_of(bytes_of(std::array{u64{header.size()}})));
  return std::string(scratch.write("layer.safetensors", length + header + data)) + ":w";
}

}  // namespace

TEST_CASE("a stored layer's blocks may lie in any slots", "[problem]") {
  const int seed = GENERATE(range(0, 30));
  Random random(seed);
  const Shape block{1 + random.below(6), 1 + random.below(6)};
  const Shape grid{1 + random.below(12), 1 + random.below(12)};
  const Mask mask = random_mask({grid.rows * block.rows, grid.cols * block.cols}, block, random);
  const i64 area = block.rows * block.cols;
  const i64 capacity = mask.blocks() + random.below(5);
  const std::vector<i32> slots = random_slots(mask.blocks(), capacity, random);
  Tensors layer{mask.shape(),
                block,
                {mask.row_start().begin(), mask.row_start().end()},
                std::vector<i64>(capacity, -1),
                std::vector<float>(capacity * area, NAN),
                std::vector<float>(capacity, NAN),
                seed % 2 == 0};
  std::vector<float> expected;
  auto slot = slots.begin();
  for (i64 row = 0; row < grid.rows; ++row) {
    for (const i64 col : mask.columns(row)) {
      layer.columns[*slot] = -2 - (row * grid.cols + col);
      layer.gates[*slot] = static_cast<float>(1 + random.below(8));
      for (i64 i = *slot * area; i < (*slot + 1) * area; ++i) {
        layer.values[i] = static_cast<float>(expected.size());
        expected.push_back(layer.values[i] * layer.gates[*slot]);
      }
      ++slot;
    }
  }
  const Scratch scratch;
  const std::string path = write_layer(scratch, layer);
  CAPTURE(seed);
  CHECK(Mask::load(path).hash() == mask.hash());
  const SparseMatrix matrix = SparseMatrix::load(path);
  REQUIRE((matrix.mask().hash() == mask.hash() && matrix.values().dtype == DType::f32));
  const auto* const values = static_cast<const float*>(matrix.values().data);
  CHECK(std::vector(values, values + expected.size()) == expected);
}

TEST_CASE("a stored layer's slots may name blocks past 32 bits", "[problem]") {
  constexpr i64 kCols = i64{1} << 26;
  std::vector<i64> row_start(101, 1);
  row_start.front() = 0;
  row_start.back() = 2;
  const Scratch scratch;
  const Mask mask = Mask::load(
      write_layer(scratch, {{100, kCols}, {1, 1}, row_start, {-1 - 100 * kCols, -1, -2 - 7}}));
  CHECK(mask.hash() == Mask({100, kCols}, {1, 1}, row_start, {7, kCols - 1}).hash());
}

TEST_CASE("a stored layer's slots must agree with each other and with its rows", "[problem]") {
  const Scratch scratch;
  const auto load = [&](std::vector<i64> columns) {
    Mask::load(write_layer(scratch, {{4, 6}, {2, 2}, {0, 1, 2}, std::move(columns)}));
  };
  CHECK_NOTHROW(load({-7, -1, -2}));
  CHECK_REFUSED(load({-8, -1, -2}), "from -7 to -1, but slot 0 has -8");
  CHECK_REFUSED(load({-7, 0, -2}), "from -7 to -1, but slot 1 has 0");
  CHECK_REFUSED(load({-7, -2, -7}), "block (1, 2) in both slot 0 and slot 2");
  CHECK_REFUSED(load({-3, -1, -2}), "2 blocks before block row 1, but the row starts say 1");
  CHECK_REFUSED(load({-1, -1, -2}), "1 blocks before block row 2, but the row starts say 2");
  CHECK_REFUSED(load({0, -7, -1}), "holds -7 among columns that are not negative");
}

}  // namespace maskforge::test
