#include <limits>

#include "base/json.h"
#include "fuzz/targets.h"
#include "io/matrix_file.h"
#include "maskforge/patterns.h"
#include "support/catch.h"
#include "support/scratch.h"

namespace maskforge::test {
namespace {

// Each tensor is 8x8, with `value` in the elements of its mask.
std::string checkpoint_of(const std::map<std::string, Mask>& tensors, float value = 2) {
  std::string header = R"({"__metadata__":{})";
  std::string data;
  for (const auto& [name, mask] : tensors) {
    Matrix matrix = matrix_of(mask, false);
    matrix.values.assign(matrix.columns.size(), value);
    const std::size_t begin = data.size();
    data += text_of(block_values(matrix, patterns::uniform({8, 8}, {8, 8}, 1), false, DType::f32));
    header += fmt::format(R"(,"{}":{{"dtype":"F32","shape":[{}],"data_offsets":[{},{}]}})", name,
                          name.ends_with("bias") ? "64" : "8,8", begin, data.size());
  }
  return fuzz::safetensors_of(header + "}", data);
}

Mask full() { return patterns::uniform({8, 8}, {4, 4}, 1); }
Mask diagonal() { return {{8, 8}, {4, 4}, {0, 1, 2}, {0, 1}}; }
Mask lower() { return {{8, 8}, {4, 4}, {0, 1, 3}, {0, 0, 1}}; }

Outcome tune(const Scratch& scratch, std::vector<std::string> arguments) {
  arguments.insert(arguments.begin(), {"tune", "--effort", "quick", "--db", scratch / "k.db"});
  return run_simulated(arguments);
}

JsonValue report_of(const Outcome& outcome) {
  CAPTURE(outcome.err);
  REQUIRE(outcome.status == 0);
  return JsonValue::parse(outcome.out);
}

std::vector<std::string> strings(const JsonValue& list, std::string_view key) {
  std::vector<std::string> found;
  for (const JsonValue& item : list.items()) found.push_back(item.at(key).string());
  return found;
}

using Strings = std::vector<std::string>;

}  // namespace

TEST_CASE("tune finds a checkpoint's sparse layers, and says what it skips", "[cli]") {
  const Scratch scratch;
  const std::string file = scratch.write(
      "model.safetensors", checkpoint_of({{"l.10", diagonal()},
                                          {"l.9", lower()},
                                          {"embed", full()},
                                          {"l.bias", full()},
                                          {"unused", patterns::uniform({8, 8}, {4, 4}, 0)}}));
  const Outcome outcome = tune(scratch, {file, "--batch", "1", "--json"});
  const JsonValue report = report_of(outcome);
  CHECK(strings(report.at("results"), "name") == Strings{"l.9", "l.10"});
  CHECK(strings(report.at("results"), "mask_hash") == Strings{lower().hash(), diagonal().hash()});
  CHECK(report.at("results").items()[0].at("parameters").at("dtype").string() == "f32");
  CHECK(strings(report.at("skipped"), "name") == Strings{"embed", "l.bias", "unused"});
  CHECK_CONTAINS(outcome.err, "skipped embed: it is dense");
  CHECK_CONTAINS(outcome.err, "skipped l.bias: its shape (64) is no matrix");

  const Outcome none = tune(scratch, {file, "--batch", "1", "--block", "8"});
  CHECK(none.status == 2);
  CHECK_CONTAINS(none.err, "100.0% of its blocks of 8x8");
  CHECK_CONTAINS(none.err, "no sparse layer");
}

TEST_CASE("tune takes no stored convolution for a linear layer", "[cli]") {
  const Scratch scratch;
  const std::string header = R"({
    "w_shape": {"dtype": "I64", "shape": [2], "data_offsets": [0, 16]},
    "w_row_start": {"dtype": "I64", "shape": [2], "data_offsets": [16, 32]},
    "w_columns": {"dtype": "I64", "shape": [1], "data_offsets": [32, 40]},
    "w_window": {"dtype": "I64", "shape": [9], "data_offsets": [40, 112]},
    "w": {"dtype": "F32", "shape": [1, 1, 2], "data_offsets": [112, 120]}})";
  const std::vector<i64> numbers{1, 6, 0, 1, 0, 1, 3, 1, 1, 0, 0, 1, 1, 2, 0};
  const std::string file = scratch.write(
      "model.safetensors", fuzz::safetensors_of(header, std::string(text_of(bytes_of(numbers)))));
  const Outcome outcome = tune(scratch, {file, "--batch", "1"});
  CHECK(outcome.status == 2);
  CHECK_CONTAINS(outcome.err, "skipped w: it is a convolution");
  CHECK(outcome.err.find("w_window") == std::string::npos);
}

TEST_CASE("a model's folder is read through its index, and its other files are passed over",
          "[cli]") {
  const Scratch scratch;
  scratch.write("m/a.safetensors", checkpoint_of({{"y", diagonal()}}));
  scratch.write("m/b.safetensors", checkpoint_of({{"x", lower()}}));
  scratch.write("m/vocab.txt", "[PAD]\nthe\n");
  scratch.write("m/config.json", "{}");
  scratch.write("m/training_args.bin", "\x80\x02");
  const std::string index =
      scratch.write("m/model.safetensors.index.json",
                    R"({"weight_map": {"x": "b.safetensors", "y": "a.safetensors"}})");
  const JsonValue report = report_of(tune(scratch, {scratch / "m", "--batch", "1", "--json"}));
  CHECK(strings(report.at("results"), "name") == Strings{"x", "y"});
  CHECK(strings(report.at("skipped"), "name") == Strings{"training_args.bin", "vocab.txt"});
  CHECK(Mask::load(index + ":y").hash() == diagonal().hash());

  scratch.write("m/a.safetensors", checkpoint_of({{"z", diagonal()}}));
  CHECK_REFUSED(Mask::load(index + ":x"), "a.safetensors: the index lists the tensor 'y'");
  scratch.write("old/pytorch_model.bin", "\x80\x02");
  CHECK_CONTAINS(tune(scratch, {scratch / "old", "--batch", "1"}).err, "save_file");
}

TEST_CASE("a folder's arrays that are no weight matrices are skipped, but no damaged file",
          "[cli]") {
  const Scratch scratch;
  const std::string bias = fuzz::npy_of("|u1", {2}, "ab");
  const Bytes array(bias.begin(), bias.end());
  scratch.write("m/bias.npy", bias);
  scratch.write("m/conv.npy", fuzz::npy_of("|u1", {1, 1, 2}, "ab"));
  scratch.write("m/many.npz", text_of(format_zip({{"a.npy", array}, {"b.npy", array}})));
  scratch.write("m/one.npz", text_of(format_zip({{"a.npy", array}})));
  scratch.write("m/words.npy", fuzz::npy_of("|S1", {1, 2}, "ab"));
  scratch.write("m/m.safetensors", checkpoint_of({{"causal", lower()}}, -1e9F));
  write_mask(scratch / "m/w.npy", diagonal(), false);
  const JsonValue report = report_of(tune(scratch, {scratch / "m", "--batch", "1", "--json"}));
  CHECK(strings(report.at("results"), "name") == Strings{"w"});
  CHECK(strings(report.at("skipped"), "name") ==
        Strings{"causal", "bias.npy", "conv.npy", "many.npz", "one.npz", "words.npy"});

  scratch.write("m/cut.npy", fuzz::npy_of("|u1", {2, 2}, "ab"));
  CHECK_CONTAINS(tune(scratch, {scratch / "m", "--batch", "1"}).err,
                 "cut.npy: the file is cut short");
}

TEST_CASE("a folder's arrays of zeros and additive masks are skipped", "[cli]") {
  const Scratch scratch;
  write_mask(scratch / "w.npy", diagonal(), false);
  scratch.write_npy("inf.npy", {2, 2}, {0, -std::numeric_limits<float>::infinity(), 0, 0});
  const MappedFile low(scratch.write_npy("low.npy", {2, 2}, {0, -1e9, 0, 0}));
  const Bytes array(low.bytes().begin(), low.bytes().end());
  scratch.write("packed.npz", text_of(format_zip({{"a.npy", array}})));
  scratch.write_npy("zero.npy", {2, 2}, {0, 0, 0, 0});
  const Outcome outcome = tune(scratch, {scratch / ".", "--batch", "1", "--json"});
  const JsonValue report = report_of(outcome);
  CHECK(strings(report.at("results"), "name") == Strings{"w"});
  CHECK(strings(report.at("skipped"), "name") ==
        Strings{"inf.npy", "low.npy", "packed.npz", "zero.npy"});
  CHECK_CONTAINS(outcome.err, "skipped low.npy: every non-zero is");
  CHECK_CONTAINS(outcome.err, "skipped zero.npy: it has no value but zero");
}

TEST_CASE("a manifest's shards are tuned, weighed against each other, and run", "[cli]") {
  const Scratch scratch;
  scratch.write("m.safetensors", checkpoint_of({{"q", lower()}, {"k", diagonal()}}));
  const std::string manifest =
      scratch.write("model.json", R"({"defaults": {"batches": [1]}, "layers": [
      {"name": "qk", "concat": ["m.safetensors:q", "m.safetensors:k"], "shards": 2, "activation": "relu"},
      {"file": "m.safetensors:k", "block": 2, "dtype": "f64", "bias": true, "batches": [1, 2]}]})");
  const JsonValue report = report_of(tune(scratch, {manifest, "--json"}));
  CHECK(strings(report.at("results"), "name") == Strings{"qk/0", "qk/1", "k", "k"});
  CHECK(report.at("results").items()[3].at("parameters").at("dtype").string() == "f64");
  const auto& blocks = report.at("shards").items().at(0).at("blocks").items();
  CHECK((blocks.at(0).integer(0, 9) == 2 && blocks.at(1).integer(0, 9) == 3));
  CHECK_CONTAINS(tune(scratch, {manifest}).out, "3            1.20x");

  const std::string x = scratch.write_npy("x.npy", {1, 8}, {1, 2, 3, 4, -1, -1, -1, -1});
  const auto run = [&](const std::string& layer) {
    return run_simulated({"run", manifest + layer, "--input", x, "-o", scratch / "y.npy", "--db",
                          scratch / "k.db", "--on-miss", "fail"});
  };
  CHECK_CONTAINS(run(":qk/1").out, "tuned");
  CHECK(read_npy(scratch / "y.npy") == std::vector<double>{12, 12, 12, 12, 0, 0, 0, 0});
  CHECK_CONTAINS(run(":qk").err, "name one, such as");
  CHECK_CONTAINS(run(":k").err, "give it with --bias");
}

TEST_CASE("a bad manifest is refused before the database is made", "[cli]") {
  const Scratch scratch;
  scratch.write("a.txt", "10\n01\n");
  const auto refusal = [&](const std::string& layer) {
    const Outcome outcome =
        tune(scratch, {scratch.write("m.json", R"({"layers": [)" + layer + "]}")});
    CHECK(outcome.status == 2);
    return outcome.err;
  };
  CHECK_CONTAINS(refusal(R"({"file": "a.txt", "batch": [1]})"),
                 "m.json: layers[0]: unknown key 'batch'");
  CHECK_CONTAINS(refusal(R"({"file": "a.txt"})"), "the layer 'a' has no 'batches'");
  CHECK_CONTAINS(refusal(R"({"file": "b.txt"})"), "m.json: layer b: cannot read");
  CHECK_FALSE(std::filesystem::exists(scratch / "k.db"));
}

}  // namespace maskforge::test
