#include <cmath>
#include <nlohmann/json.hpp>

#include "base/random.h"
#include "maskforge/maskforge.h"
#include "support/catch.h"
#include "support/needs.h"
#include "support/scratch.h"
#include "support/training.h"

namespace maskforge::test {
namespace {

using nlohmann::json;

// MASKFORGE_TEST_COMMAND names another build of the command.
json report_of(std::vector<std::string> words, const std::vector<std::string>& more = {}) {
  const char* const other = std::getenv("MASKFORGE_TEST_COMMAND");
  words.insert(words.begin(), other != nullptr ? other : program_path("maskforge"));
  words.insert(words.end(), more.begin(), more.end());
  words.emplace_back("--json");
  const Outcome outcome = run_command(words);
  CAPTURE(words, outcome.err);
  REQUIRE(outcome.status == 0);
  return json::parse(outcome.out);
}

// The largest difference from X W^T, over the sum of the terms' sizes.
double worst_error(std::span<const float> x, std::span<const double> w, std::span<const double> y,
                   i64 batch) {
  const i64 cols = std::ssize(x) / batch;
  const i64 rows = std::ssize(w) / cols;
  REQUIRE(std::ssize(y) == batch * rows);
  double worst = 0;
  for (i64 row = 0; row < rows; ++row) {
    std::vector<double> sums(batch);
    double size = 1e-30;
    for (i64 col = 0; col < cols; ++col) {
      const double weight = w[row * cols + col];
      size += std::abs(weight);
      for (i64 i = 0; weight != 0 && i < batch; ++i) sums[i] += weight * x[i * cols + col];
    }
    for (i64 i = 0; i < batch; ++i) {
      const double error = std::abs(y[i * rows + row] - sums[i]) / size;
      worst = std::isnan(error) ? HUGE_VAL : std::max(worst, error);
    }
  }
  return worst;
}

}  // namespace

TEST_CASE("real layers are tuned on the CPU, found by another process, and right",
          "[data][sanitize]") {
  const std::string name = GENERATE("npz/lyra_proj_bsr4.npz", "npy/wavernn_finelogit_4x4.npy",
                                    "npz/pyamg_bar_bsr3.npz", "npy/mobilenet_contraction_1x1_4.npy",
                                    "txt/bert_block32/layer_0_attention_self_key.txt");
  CAPTURE(name);
  const Scratch scratch;
  const std::string database = scratch / "kernels.db";
  std::vector<std::string> file{data_folder() / name};
  if (name.ends_with(".txt")) file.insert(file.end(), {"--grid", "--block", "32"});
  const i64 cols = report_of({"mask", "info"}, file)["cols"];
  report_of({"mask", "convert", "-o", scratch / "w.npy"}, file);
  file.insert(file.end(),
              {"--db", database, "--device", "cpu", "--dtype", "f32", "--threads", "2"});

  for (const std::string status : {"tuned", "cached"}) {
    const json report = report_of({"tune", "--batch", "1,64", "--effort", "quick"}, file);
    REQUIRE(report["results"].size() == 2);
    for (const json& result : report["results"]) CHECK(result["status"] == status);
    CHECK((report["compiles"] == 0) == (status == "cached"));
  }
  const std::string hash = report_of({"db", "list", "--db", database})[0]["mask_hash"];
  for (const json& problem : report_of({"db", "show", hash, "--db", database})) {
    for (const json& trial : problem["trials"]) CHECK(trial["status"] == "ok");
  }

  for (const i64 batch : {1, 37}) {
    Random random(batch);
    std::vector<float> x(batch * cols);
    for (float& value : x) value = static_cast<float>(random.symmetric());
    const json report = report_of({"run", "--input", scratch.write_npy("x.npy", {batch, cols}, x),
                                   "-o", scratch / "y.npy", "--on-miss", "fail"},
                                  file);
    CHECK(report["origin"] == "tuned");
    CHECK(worst_error(x, read_npy(scratch / "w.npy"), read_npy(scratch / "y.npy"), batch) < 1e-6);
  }
}

// It is planned here and runs the command's code, and another C++ compiler may have built that.
TEST_CASE("a live layer runs the winners of another build", "[data][sanitize]") {
  const Scratch scratch;
  const std::string file = data_folder() / "npz/lyra_proj_bsr4.npz";
  report_of({"tune", file, "--live", "--batch", "1,64", "--effort", "quick", "--dtype", "f32"},
            {"--db", scratch / "kernels.db", "--device", "cpu"});
  const Library library(
      {.database = scratch / "kernels.db", .device = "cpu", .on_miss = MissPolicy::fail});
  const LiveLinear layer =
      library.live_linear(Mask::load(file), {.dtype = DType::f32, .batches = {1, 64}});
  for (const Pass pass : kPasses) {
    const auto operation =
        live_operation(pass, layer.mask(), {Arithmetic{DType::f32}}, layer.capacity());
    for (const i64 batch : {1, 37}) {
      CAPTURE(name_of(pass), batch);
      CHECK(pass_error(*open_device("cpu"), *operation, layer, batch) == kNoError);
    }
  }
}

}  // namespace maskforge::test
