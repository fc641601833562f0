#include "io/manifest/layer_parts.h"
#include "io/matrix_file.h"
#include "maskforge/patterns.h"
#include "problem/ops/attention_request.h"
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
                     "here", {{.batches = {16}}, {.block = {2, 2}}});
  REQUIRE(layers.size() == 2);
  CHECK(layers[0].name == "fc.weight");
  CHECK(layers[0].settings.load.block == Shape{8, 8});
  CHECK(layers[0].settings.linear.bias);
  CHECK(layers[0].settings.batches == std::vector<i64>{16});
  CHECK(layers[1].name == "b");
  CHECK(layers[1].parts[0].file == "here/b.mtx.gz");
  CHECK(layers[1].settings.load.block == block);
  CHECK(layers[1].settings.dtype == dtype);
  CHECK(layers[1].settings.linear.activation == activation);
  CHECK_FALSE(layers[1].settings.linear.bias);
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
  CHECK_REFUSED(layer_from(R"("name": "a")"), "one of 'file', 'concat'");
  CHECK_REFUSED(layer_from(R"("file": "a.npy"}, {"file": "a.txt")"),
                "layers[1]: an earlier layer has the name 'a'");
  CHECK_REFUSED(layer_from("\n\"file\" 1"), "line 2");
}

TEST_CASE("names and whole numbers may be spelt as other programs do", "[problem]") {
  const ManifestLayer layer = layer_from(
      R"("file": "a", "block": 16.0, "batches": [1.0, 1.024e3], "activation": "GELU", )"
      R"("dtype": "torch.bfloat16", "op": "Linear ", "shards": 2.0, "shard_axis": "Columns", )"
      R"("passes": ["Input-Gradient"])");
  CHECK(layer.settings.load.block == Shape{16, 16});
  CHECK(layer.settings.batches == std::vector<i64>{1, 1024});
  CHECK(layer.settings.linear.activation == Activation::gelu);
  CHECK(layer.settings.dtype == DType::bf16);
  CHECK(layer.settings.passes == std::set{LayerPass::input_gradient});
  CHECK((layer.shards == 2 && layer.shard_axis == Axis::cols));
  CHECK(layer_from(R"("file": "a", "activation": "gelu_new")").settings.linear.activation ==
        Activation::gelu_tanh);
  CHECK(layer_from(R"("file": "a", "block": "8")").settings.load.block == Shape{8, 8});
  CHECK_REFUSED(layer_from(R"("file": "a", "batches": ["1,024"])"), "not the text '1,024'");
  CHECK_REFUSED(layer_from("\"file\": \"a\",\n"), "remove the comma after the last item");
  CHECK_REFUSED(layer_from(R"("file": "a", "block": 16.5)"), "not 16.5");
  CHECK_REFUSED(layer_from(R"("file": "a", "activation": "Quick_GELU")"), "'Quick_GELU'");
}

// Users keep their manifests, so this text must never need a change.
TEST_CASE("a manifest of the first release means what it did", "[problem]") {
  const auto layers = parse_manifest(R"({
    "defaults": {"block": 32, "dtype": "bf16", "batches": [1, 16, 4096], "sm_limit": 8, "threads": 2},
    "layers": [  // every key
      {"file": "m.safetensors:fc1.weight", "bias": true, "activation": "gelu_tanh", "residual": true,
       "compact": true, "layouts": 2, "tf32": true, "transpose": true},
      {"name": "qkv", "shards": 2, "shard_axis": "cols", "concat_axis": "cols",
       "concat": ["q.npy", {"file": "k.npy", "rows": [0, 64], "transpose": true}]},
      {"file": "head.npz", "rows": [0, 1024], "cols": [32, 64], "block": [16, 32], "grid": true,
       "live": true, "f32_gradient": true, "passes": ["backward"]},
      {"file": "w.npy", "quantization": "int4", "group": 64, "zero_points": true, "fp8_output": false},
      {"name": "mlp", "op": "gated", "activation": "silu", "masks": ["gate.npy", "up.npy"]},
      {"name": "moe", "op": "experts", "experts": 32, "gated": true, "shape": [2048, 4096]},
      {"file": "local.npy", "op": "attention", "heads": 16, "key_heads": 4, "head_size": 64,
       "causal": true, "window": 256, "sinks": 4, "align_last": true, "device_masks": false,
       "passes": ["forward", "decode"], "page_size": 64, "queries": 2}]})",
                                     "here", {});
  std::vector<std::string> names;
  std::ranges::transform(layers, std::back_inserter(names), &ManifestLayer::name);
  REQUIRE(names ==
          std::vector<std::string>{"fc1.weight", "qkv", "head", "w", "mlp", "moe", "local"});
  const LayerSettings& plain = layers[0].settings;
  CHECK((plain.load.block == Shape{32, 32} && plain.dtype == DType::bf16 &&
         plain.linear.sm_limit == 8));
  CHECK(plain.batches == std::vector<i64>{1, 16, 4096});
  CHECK((plain.linear.bias && plain.linear.residual && plain.compact && plain.linear.tf32 &&
         plain.layouts == 2));
  CHECK((plain.linear.activation == Activation::gelu_tanh && layers[0].parts.at(0).transpose));
  CHECK((layers[1].shard_axis == Axis::cols && layers[1].concat_axis == Axis::cols));
  CHECK((layers[1].parts.at(1).file == "here/k.npy" && layers[1].parts.at(1).transpose));
  CHECK((layers[2].settings.load.block == Shape{16, 32} && layers[2].settings.load.grid));
  CHECK(layers[2].settings.distinct_passes() ==
        std::vector{LayerPass::input_gradient, LayerPass::weight_gradient});
  CHECK((layers[3].settings.linear.quantization == Quantization::int4 &&
         layers[3].settings.linear.group == 64));
  CHECK((layers[4].settings.op == LayerKind::gated && layers[4].apart));
  CHECK((layers[5].settings.linear.experts == 32 && layers[5].shape == Shape{2048, 4096}));
  const LayerSettings& local = layers[6].settings;
  CHECK((local.options<AttentionRequest>().heads == 16 &&
         local.options<AttentionRequest>().key_heads == 4 &&
         local.options<AttentionRequest>().head_size == 64 &&
         local.options<AttentionRequest>().causal));
  CHECK((local.options<AttentionRequest>().window == 256 &&
         local.options<AttentionRequest>().sinks == 4 && local.align_last &&
         local.options<AttentionRequest>().page_size == 64));
}

TEST_CASE("a default is for the layers whose operation has it", "[problem]") {
  const auto layers = parse_manifest(R"({"defaults": {"bias": true, "heads": 4}, "layers": [
      {"file": "a"}, {"name": "b", "op": "attention", "masks": ["b", "c"], "tf32": false}]})",
                                     "", {});
  CHECK((layers[0].settings.linear.bias &&
         layers[0].settings.options<AttentionRequest>().heads == 0));
  CHECK((!layers[1].settings.linear.bias &&
         layers[1].settings.options<AttentionRequest>().heads == 4));
  CHECK_REFUSED(layer_from(R"("file": "a", "causal": true)"),
                "'causal' does not apply to the operation linear, but to attention");
  LayerSettings gated;
  gated.linear.gated = true;
  CHECK_REFUSED(parse_manifest(R"({"layers": [{"file": "a"}]})", "", gated),
                "the default or flag 'gated' does not apply");
  CHECK_REFUSED(layer_from(R"("file": "a", "passes": "forward")"), "'passes' takes");
  CHECK_REFUSED(layer_from(R"("name": "a", "masks": [])"), "one part or more");
  CHECK_REFUSED(layer_from(R"("shape": 64)"), "'shape' needs 'name'");
}

TEST_CASE("each shard of a fused layer has its share of every part", "[problem]") {
  const Scratch scratch;
  scratch.write("q.csv", "2,0\n3,4\n0,5\n6,0\n");
  scratch.write("k.csv", "9,7,0\n9,0,8\n");
  const std::string fused =
      R"("name": "qk", "concat": ["q.csv", {"file": "k.csv", "cols": [1, 3]}], )";
  const auto shard_of = [&](const std::string& rest, i64 shard) {
    return rows_of(
        LayerParts(layer_from(fused + rest, scratch / ""), Content::values).entries(shard));
  };
  CHECK(shard_of(R"("shards": 2)", 0) == Rows{{2, 0}, {3, 4}, {7, 0}});
  CHECK(shard_of(R"("shards": 2)", 1) == Rows{{0, 5}, {6, 0}, {0, 8}});
  CHECK(shard_of(R"("shards": 2, "shard_axis": "cols")", 1) == Rows{{0}, {4}, {5}, {0}, {0}, {8}});
  CHECK_REFUSED(shard_of(R"("shards": 4)", 0), "k.csv: 2 rows do not make 4 equal shards");
}

TEST_CASE("a detected block shrinks to fit the cuts and joints, and a given one does not",
          "[problem]") {
  const Scratch scratch;
  write_mask(scratch / "a.npy", Mask({12, 8}, {4, 4}, {0, 1, 2, 3}, {0, 1, 0}), false);
  write_mask(scratch / "b.npy", Mask({6, 8}, {4, 4}, {0, 1, 2}, {0, 1}), false);
  const auto block_of = [&](const std::string& members) {
    return LayerParts(layer_from(members, scratch / ""), Content::pattern).masks().back().block();
  };
  CHECK(block_of(R"("file": "a.npy", "shards": 3)") == Shape{4, 4});
  CHECK(block_of(R"("file": "a.npy", "shards": 2)") == Shape{2, 4});
  CHECK(block_of(R"("file": "a.npy", "cols": [3, 8])") == Shape{4, 1});
  CHECK(block_of(R"("name": "c", "concat": ["a.npy", "b.npy"])") == Shape{4, 4});
  CHECK(block_of(R"("name": "c", "concat": ["b.npy", "a.npy"])") == Shape{2, 4});
  CHECK_REFUSED(block_of(R"("file": "a.npy", "shards": 2, "block": 4)"), "cut through blocks");
  CHECK_REFUSED(block_of(R"("file": "a.npy", "rows": [0, 16])"), "no part of the shape 12x8");
}

TEST_CASE("a shard's entries give its mask", "[problem]") {
  const int seed = GENERATE(range(0, 32));
  CAPTURE(seed);
  Random random(seed);
  const Scratch scratch;
  for (const std::string name : {"a.npy", "b.npy"}) {
    write_mask(
        scratch / name,
        patterns::uniform({12, 12}, {1 + random.below(5), 1 + random.below(5)}, 0.5, random.next()),
        false);
  }
  const std::string members = fmt::format(
      R"("name": "c", "concat": ["a.npy", {{"file": "b.npy", "transpose": true}}], "shards": 3, )"
      R"("concat_axis": "{}", "shard_axis": "{}"{})",
      seed % 2 == 0 ? "rows" : "cols", seed / 2 % 2 == 0 ? "rows" : "cols",
      seed / 4 % 2 == 0 ? "" : R"(, "grid": true, "block": [2, 5])");
  const LayerParts parts(layer_from(members, scratch / ""), Content::values);
  for (i64 shard = 0; shard < 3; ++shard) {
    CHECK(mask_of(parts.entries(shard), parts.settings().load).hash() ==
          parts.masks().at(shard).hash());
  }
}

TEST_CASE("no layer has the name of another's shard", "[problem]") {
  const auto pair = [](std::string_view name) {
    return layer_from(
        fmt::format(R"("name": "{}", "file": "b"}}, {{"file": "a", "shards": 2)", name));
  };
  CHECK_REFUSED(pair("a/1"), "layers[0]: a shard of the layer 'a' has the name 'a/1' too");
  CHECK(pair("a/2").name == "a/2");
  CHECK(pair("a/01").name == "a/01");
}

}  // namespace maskforge::test
