#include "problem/layer_parts.h"
#include "samples.h"
#include "support/scratch.h"

namespace maskforge::test {
namespace {

ManifestLayer layer_from(std::string_view members, const std::string& folder = "") {
  return parse_manifest(fmt::format(R"({{"layers": [{{{}}}]}})", members), folder, {}).front();
}

}  // namespace

TEST_CASE("a layer's setting beats the defaults, which beat the flags", "[problem]") {
  Random random(GENERATE(range(0, 10)));
  const Shape block{1 + random.below(99), 1 + random.below(99)};
  const auto dtype = static_cast<DType>(random.below(4));
  const auto activation = static_cast<Activation>(random.below(5));
  const auto layers =
      parse_manifest(fmt::format("\xef\xbb\xbf"
                                 R"({{"layers": [{{"file": "m.safetensors:fc.weight"}}, // a note
          {{"file": "b.mtx.gz", "block": [{}, {}], "dtype": "{}", "activation": "{}", "bias": false, "batches": [3, 1]}}],
          "defaults": {{"block": 8, "bias": true}}}})",
                                 block.rows, block.cols, name_of(dtype), name_of(activation)),
                     "here", {.load = {.block = {2, 2}}, .batches = {16}});
  REQUIRE(layers.size() == 2);
  CHECK(layers[0].name == "fc.weight");
  CHECK(layers[0].settings.load.block == Shape{8, 8});
  CHECK(layers[0].settings.parameters.bias);
  CHECK(layers[0].settings.batches == std::vector<i64>{16});
  CHECK(layers[1].name == "b");
  CHECK(layers[1].parts[0].file == "here/b.mtx.gz");
  CHECK(layers[1].settings.load.block == block);
  CHECK(layers[1].settings.dtype == dtype);
  CHECK(layers[1].settings.parameters.activation == activation);
  CHECK_FALSE(layers[1].settings.parameters.bias);
  CHECK(layers[1].settings.batches == std::vector<i64>{1, 4});
}

TEST_CASE("a manifest's error names the key", "[problem]") {
  CHECK_REFUSED(layer_from(R"("file": "a", "blok": 4)"), "layers[0]: unknown key 'blok'");
  CHECK_REFUSED(layer_from(R"("name": "a", "concat": [{"file": "a", "block": 4}])"),
                "unknown key 'block'");
  CHECK_REFUSED(parse_manifest(R"({"layer": []})", "", {}), "unknown key 'layer'");
  CHECK_REFUSED(parse_manifest(R"({"defaults": {"file": "a"}})", "", {}),
                "defaults: unknown key 'file'");
  CHECK_REFUSED(layer_from(R"("file": "a", "bias": 1)"), "'bias' takes true or false, not 1");
  CHECK_REFUSED(layer_from(R"("file": "a", "batches": [1.5])"), "'batches' takes a whole number");
  CHECK_REFUSED(layer_from(R"("file": "a", "file": "b")"), "'file' appears twice");
  CHECK_REFUSED(layer_from(R"("file": "a", "shard_axis": "cols")"), "'shard_axis' needs 'shards'");
  CHECK_REFUSED(layer_from(R"("name": "a")"), "either 'file' or 'concat'");
  CHECK_REFUSED(layer_from(R"("file": "a.npy"}, {"file": "a.txt")"),
                "layers[1]: an earlier layer has the name 'a'");
  CHECK_REFUSED(layer_from("\n\"file\" 1"), "line 2");
}

TEST_CASE("each shard of a fused layer has its share of every part", "[problem]") {
  const Scratch scratch;
  scratch.write("q.csv", "2,0\n3,4\n0,5\n6,0\n");
  scratch.write("k.csv", "9,7,0\n9,0,8\n");
  const std::string fused =
      R"("name": "qk", "concat": ["q.csv", {"file": "k.csv", "cols": [1, 3]}], )";
  const auto shards_of = [&](const std::string& rest) {
    return LayerParts(layer_from(fused + rest, scratch / ""), Content::values).weights();
  };
  const auto by_rows = shards_of(R"("shards": 2)");
  CHECK(rows_of(matrix_of(by_rows.at(0))) == Rows{{2, 0}, {3, 4}, {7, 0}});
  CHECK(rows_of(matrix_of(by_rows.at(1))) == Rows{{0, 5}, {6, 0}, {0, 8}});
  const auto by_cols = shards_of(R"("shards": 2, "shard_axis": "cols")");
  CHECK(rows_of(matrix_of(by_cols.at(1))) == Rows{{0}, {4}, {5}, {0}, {0}, {8}});
  CHECK_REFUSED(shards_of(R"("shards": 4)"), "k.csv: 2 rows do not make 4 equal shards");
}

}  // namespace maskforge::test
