#include "problem/ops/layer_spec.h"
#include "support/catch.h"
#include "support/problems.h"
#include "support/scratch.h"
#include "targets.h"

namespace maskforge::test {
namespace {

Mask any_mask(Random& random) {
  const Shape shape{1 + random.below(90), 1 + random.below(90)};
  return random_mask(shape, {1 + random.below(12), 1 + random.below(12)}, random);
}

// Each value is its own place among the blocks.
std::string checkpoint_of(const Mask& mask, i64 capacity) {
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
  std::vector<float> values(capacity * mask.block().rows * mask.block().cols);
  for (std::size_t i = 0; i < values.size(); ++i) values[i] = static_cast<float>(i);
  std::vector<i32> columns(mask.columns().begin(), mask.columns().end());
  columns.resize(capacity);
  add("w_shape", "I64", {2}, std::array{mask.shape().rows, mask.shape().cols});
  add("w_row_start", "I64", {std::ssize(mask.row_start())}, mask.row_start());
  add("w_columns", "I32", {capacity}, columns);
  add("w", "F32", {capacity, mask.block().rows, mask.block().cols}, values);
  return fuzz::safetensors_of(header + "}", data);
}

}  // namespace

TEST_CASE("a stored layer gives back its mask and its values", "[fuzz]") {
  const int seed = GENERATE(range(0, 30));
  Random random(seed);
  const Scratch scratch;
  const Mask mask = any_mask(random);
  const Checkpoint checkpoint(
      scratch.write("layer.safetensors", checkpoint_of(mask, mask.blocks() + random.below(3))));
  const StoredLayer layer = StoredLayer::of(checkpoint, checkpoint.find("w")).value();
  CAPTURE(seed);
  CHECK(layer.mask().hash() == mask.hash());

  const auto [rows, cols] = mask.block();
  std::vector<double> expected;
  for (i64 row = 0; row < mask.shape().rows; ++row) {
    i64 block = mask.row_start()[row / rows];
    for (const i64 block_col : mask.columns(row / rows)) {
      for (i64 col = 0; col < std::min(cols, mask.shape().cols - block_col * cols); ++col)
        expected.push_back(static_cast<double>((block * rows + row % rows) * cols + col));
      ++block;
    }
  }
  CHECK(layer.to_matrix(Content::values).values == expected);
}

TEST_CASE("a miss file gives back its problems", "[fuzz]") {
  const int seed = GENERATE(range(0, 30));
  Random random(seed);
  const Scratch scratch;
  const std::string path = scratch / "misses.jsonl";
  const Target target = generic_target("sm_80");
  MissFile file(path);
  std::vector<std::pair<std::string, Key>> written;
  LayerSpec spec{.dtype = pick(random, {DType::f16, DType::f64})};
  spec.linear = {Epilogue{.bias = random.below(2) == 0}, WeightFormat{.live = random.below(2) == 0},
                 Resources{.sm_limit = static_cast<int>(random.below(9))}};
  for (const auto& operation : spec.operations({any_mask(random)})) {
    const Problem problem{operation, i64{1} << random.below(13)};
    const std::string name = pick<std::string>(random, {"fc1", "", "a \"b\"\nü"});
    file.append(problem, target, name);
    CHECK_REFUSED(file.append(problem, target, "gr\xf6\xdf"), "0xf6 is not valid UTF-8");
    written.emplace_back(name, Key::of(problem, target));
  }
  const MappedFile text(path);
  std::vector<std::pair<std::string, Key>> read;
  for (const LoggedMiss& miss : parse_misses(Lines(text.bytes())).misses)
    read.emplace_back(miss.name, miss.key);
  CAPTURE(seed);
  CHECK((read == written));
}

}  // namespace maskforge::test
