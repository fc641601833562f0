// The commands on operations with several masks, no dense layout or no weights.

#include <cmath>
#include <numeric>

#include "base/json.h"
#include "base/random.h"
#include "io/matrix_file.h"
#include "maskforge/attention.h"
#include "maskforge/experts.h"
#include "maskforge/library.h"
#include "maskforge/patterns.h"
#include "support/site.h"

namespace maskforge::test {
namespace {

std::string output_on_cpu(const Words& words) {
  const Outcome outcome = run_maskforge(words);
  CAPTURE(words, outcome.err);
  REQUIRE(outcome.status == 0);
  return outcome.out;
}

struct Model : Site {
  Mask a = patterns::uniform({32, 32}, {16, 16}, 0.5, 1);
  Mask b = patterns::uniform({32, 32}, {16, 16}, 0.75, 2);
  std::string manifest = scratch.write("model.json", R"({
      "defaults": {"block": 16, "dtype": "f32", "threads": 1, "batches": [1]}, "layers": [
      {"name": "int4", "file": "a.npy", "quantization": "int4", "group": 16, "zero_points": true},
      {"name": "mlp", "op": "gated", "masks": ["a.npy", "b.npy"], "activation": "silu"},
      {"name": "moe", "op": "experts", "masks": ["b.npy", "a.npy"], "passes": ["backward"]},
      {"name": "full", "op": "experts", "shape": 32, "experts": 2, "gated": true},
      {"name": "heads", "op": "attention", "masks": ["a.npy", "b.npy"], "heads": 4, "key_heads": 2,
       "head_size": 8, "causal": true, "passes": ["backward", "decode"], "page_size": 16},
      {"name": "lists", "op": "attention", "file": "a.npy", "head_size": 8, "device_masks": true}]})");
  static constexpr std::size_t kProblems = 8;

  Model() {
    write_mask(scratch / "a.npy", a, false);
    write_mask(scratch / "b.npy", b, false);
  }

  // As a program would. Returns how many of the manifest's layers miss.
  int misses_in(const std::string& file) const {
    const Library library({.database = file,
                           .device = "cpu",
                           .on_miss = MissPolicy::fail,
                           .miss_file = scratch / "misses.jsonl"});
    constexpr DType kF32 = DType::f32;
    const std::vector<i64> one{1};
    const std::vector full(4, patterns::uniform({32, 32}, {16, 16}, 1));
    const std::vector<std::function<void()>> requests{
        [&] {
          library.linear(a, {.dtype = kF32,
                             .batches = one,
                             .threads = 1,
                             .quantization = Quantization::int4,
                             .group = 16,
                             .zero_points = true});
        },
        [&] {
          library.gated_linear(
              a, b, {.dtype = kF32, .batches = one, .activation = Activation::silu, .threads = 1});
        },
        [&] {
          library.experts({b, a}, {.dtype = kF32,
                                   .batches = one,
                                   .passes = {Pass::input_gradient, Pass::weight_gradient},
                                   .threads = 1});
        },
        [&] {
          library.experts(full, {.dtype = kF32, .batches = one, .gated = true, .threads = 1});
        },
        [&] {
          library.attention({a, b}, {.dtype = kF32,
                                     .heads = 4,
                                     .key_heads = 2,
                                     .head_size = 8,
                                     .causal = true,
                                     .passes = {AttentionPass::backward, AttentionPass::decode},
                                     .page_size = 16,
                                     .batches = one,
                                     .threads = 1});
        },
        [&] {
          library.attention({a}, {.dtype = kF32,
                                  .head_size = 8,
                                  .source = MaskSource::device,
                                  .batches = one,
                                  .threads = 1});
        }};
    int misses = 0;
    for (const auto& request : requests) {
      try {
        request();
      } catch (const MissError&) {
        ++misses;
      }
    }
    return misses;
  }

  std::size_t listed(const Words& filters = {}) const {
    return JsonValue::parse(output_on_cpu(db(Words{"list", "--json"} + filters))).items().size();
  }
};

}  // namespace

TEST_CASE_METHOD(Model, "what a manifest had tuned is found by requests, and survives upkeep",
                 "[cpu]") {
  const std::string table =
      output_on_cpu(tune({manifest, "--device=cpu", "--verify", "--budget=0"}));
  CHECK(contains(table, "heads (attention_decode)"));
  CHECK(contains(table, "4 of 32x32"));
  CHECK(misses_in(database) == 0);
  CHECK(listed() == kProblems);
  CHECK(listed({"--op=experts"}) == 3);
  CHECK(listed({"--op=gated"}) == 2);
  CHECK_CONTAINS(output_on_cpu(db({"show", "heads"})), "define void");
  output_on_cpu(db({"prune", "--trials"}));
  output_on_cpu(db({"verify", "--run", "--device=cpu"}));

  output_on_cpu({"report", "--db", database, "-o", scratch / "report.html"});
  const std::string page = read_text(scratch / "report.html");
  CHECK(contains(page, R"("mask_count":4)"));
  CHECK_FALSE(contains(page, R"("trouble":)"));
  CHECK_CONTAINS(output_on_cpu({"explain", manifest + ":heads", "--pass=decode", "--batch=1",
                                "--device=cpu", "--db", database}),
                 "tuned");

  output_on_cpu(db({"export", manifest, "-o", scratch / "deployed.db"}));
  output_on_cpu({"db", "merge", scratch / "deployed.db", "--db", scratch / "merged.db"});
  CHECK(misses_in(scratch / "merged.db") == 0);
  output_on_cpu(db({"prune", "--op=gated"}));
  CHECK(misses_in(database) == 2);

  // The misses alone are enough to tune them, from the database and from the file.
  output_on_cpu(serve() + Words{"--once", "--device=cpu", "--budget=0"});
  CHECK(misses_in(database) == 0);
  output_on_cpu({"tune", scratch / "misses.jsonl", "--device=cpu", "--check", "--db", database});
}

TEST_CASE_METHOD(Model, "every operation has unmeasured winners, and a source for each pass",
                 "[cpu]") {
  output_on_cpu(tune({manifest, "--device=cpu", "--no-measure"}));
  CHECK(misses_in(database) == 0);
  const auto source = [&](const std::string& pass) {
    return output_on_cpu({"emit", manifest + ":heads", "--arch=x86-64", "--batch=1", pass});
  };
  CHECK(source("--pass=backward") != source("--pass=decode"));
}

TEST_CASE_METHOD(Site, "run computes gated and quantized layers", "[cpu]") {
  constexpr i64 kSide = 32;
  Random random(1);
  std::array<std::vector<float>, 3> values;  // G, U and two rows of X
  for (std::vector<float>& matrix : values) {
    while (std::ssize(matrix) < kSide * kSide)
      matrix.push_back(static_cast<float>(random.below(201) - 100) / 100);
  }
  values[2].resize(2 * kSide);
  const std::string gate = scratch.write_npy("g.npy", {kSide, kSide}, values[0]);
  const std::string up = scratch.write_npy("u.npy", {kSide, kSide}, values[1]);
  const std::string x = scratch.write_npy("x.npy", {2, kSide}, values[2]);
  const auto product = [&](int matrix, i64 at) {
    return std::inner_product(&values[2][at / kSide * kSide],
                              &values[2][at / kSide * kSide] + kSide,
                              &values[matrix][at % kSide * kSide], 0.0);
  };
  // The root of the mean square, as a share of the result's.
  const auto error_of_run = [&](const Words& words, const auto& expected) {
    output_on_cpu(Words{"run", "--block=16", "--input", x, "-o", scratch / "y.npy", "--device=cpu",
                        "--db", database} +
                  words);
    const std::vector<double> y = read_npy(scratch / "y.npy");
    double errors = 0;
    double squares = 0;
    for (i64 at = 0; at < 2 * kSide; ++at) {
      errors += std::pow(y.at(at) - expected(at), 2);
      squares += std::pow(expected(at), 2);
    }
    return std::sqrt(errors / squares);
  };
  CHECK(error_of_run({gate, up, "--op=gated", "--activation=relu"}, [&](i64 at) {
          return std::max(0.0, product(0, at)) * product(1, at);
        }) < 1e-6);
  // Uniform values in n steps are off by about 1/n of their size, and e4m3 ones by 1/40 each time.
  const std::vector<std::pair<Words, double>> quantized{
      {{"--quantization=int8"}, 1.0 / 255},
      {{"--quantization=int4", "--group=16", "--zero-points"}, 1.0 / 15},
      {{"--quantization=fp8"}, std::sqrt(2) / 40},
      {{"--quantization=fp8", "--fp8-output"}, std::sqrt(3) / 40}};
  for (const auto& [flags, typical] : quantized) {
    const double error = error_of_run(Words{gate} + flags, [&](i64 at) { return product(0, at); });
    CAPTURE(flags, error);
    CHECK((error > typical / 2 && error < typical * 1.5));
  }
}

}  // namespace maskforge::test
