#include <nlohmann/json.hpp>

#include "support/catch.h"
#include "support/scratch.h"

namespace maskforge::test {
namespace {

using nlohmann::json;
using Words = std::vector<std::string>;

struct Advice {
  Scratch scratch;
  std::string database = scratch / "model.db";
  std::string grid = scratch.write("fc1.txt", "1 0\n0 1\n1 1\n");

  Outcome run(Words words, const Words& more = {}) const {
    words.insert(words.end(), more.begin(), more.end());
    words.insert(words.end(), {"--db", database});
    return run_simulated(words);
  }

  Outcome on_grid(const std::string& command, const Words& more) const {
    return run({command, grid, "--grid", "--block", "32", "--batch", "8"}, more);
  }
};

}  // namespace

TEST_CASE_METHOD(Advice, "explain shows the best guess, and the winner once there is one",
                 "[cli]") {
  const json guess = json::parse(on_grid("explain", {"--json", "--compact"}).out);
  CHECK(guess["origin"] == "heuristic");
  CHECK(guess["time_us"].is_null());
  CHECK(guess["flop"] == 2 * 8 * 4 * 32 * 32);
  CHECK(guess["least_bytes"] == 2 * (4 * 32 * 32 + 8 * (96 + 64)));
  CHECK(guess["l2_bytes"] >= 2 * 4 * 32 * (32 + 8));
  CHECK(guess["limited_by"] == "latency");
  CHECK_FALSE(std::filesystem::exists(database));

  const json tuned =
      json::parse(on_grid("tune", {"--json", "--effort", "quick"}).out)["results"][0];
  const json winner = json::parse(on_grid("explain", {"--json"}).out);
  CHECK(winner["origin"] == "tuned");
  CHECK(winner["family"] == tuned["family"]);
  CHECK(winner["time_us"] < winner["dense_us"]);
  CHECK_CONTAINS(on_grid("explain", {"--arch", "sm_80"}).out, "heuristic");
}

TEST_CASE("explain tells a product that memory limits from one that arithmetic does", "[cli]") {
  const Scratch scratch;
  const std::string mask = scratch / "mask.npy";
  REQUIRE(run_maskforge({"mask", "make", "uniform", "--shape", "8192", "--block", "128",
                         "--density", "0.5", "--to-grid", "-o", mask})
              .status == 0);
  const auto explained_at = [&](const std::string& batch) {
    return json::parse(run_maskforge({"explain", mask, "--grid", "--block", "128", "--batch", batch,
                                      "--arch", "sm_90a", "--db", scratch / "none.db", "--json"})
                           .out);
  };
  CHECK(explained_at("1")["limited_by"] == "memory");
  const json limits = explained_at("8192")["limits_us"];
  CHECK(limits["arithmetic"] > 3 * limits["memory"].get<double>());
}

TEST_CASE_METHOD(Advice, "advise measures each block and density against dense", "[cli]") {
  const Words advise{"advise",  "--shape",  "64x96",     "--batch", "4",
                     "--block", "16,32x16", "--density", "0.5,0.25"};
  const json results = json::parse(run(advise, {"--json"}).out)["results"];
  REQUIRE(results.size() == 4);
  CHECK(results[3]["block"] == json{32, 16});
  CHECK(results[3]["density"] == 0.25);
  // The simulated device takes 10 to 11 us for a sparse product, and 30 for a dense one.
  for (const json& result : results) CHECK(std::abs(result["speedup"].get<double>() - 2.87) < 0.14);
  CHECK_CONTAINS(run(advise).out, "25%");
  CHECK_CONTAINS(run(advise).out, "32x16");
}

TEST_CASE_METHOD(Advice, "advise gives the density that whole blocks come to", "[cli]") {
  const Words advise{"advise",  "--shape", "64",        "--batch", "4",
                     "--block", "32",      "--density", "0.2"};
  CHECK(json::parse(run(advise, {"--json"}).out)["results"][0]["density"] == 0.25);
  CHECK_CONTAINS(run(advise).out, "x at 25%");
}

TEST_CASE_METHOD(Advice, "without tensor cores of our own, the guess at large batches is cuBLASLt",
                 "[cli]") {
  const std::string mask = scratch / "mask.npz";
  REQUIRE(run_maskforge({"mask", "make", "uniform", "--shape", "4096", "--block", "32", "--density",
                         "0.25", "-o", mask})
              .status == 0);
  const Outcome outcome =
      run({"explain", mask, "--batch", "4096", "--arch", "sm_75", "--dtype", "f16", "--json"});
  CHECK(json::parse(outcome.out)["family"] == "cublas");
}

TEST_CASE_METHOD(Advice, "bad input to explain and advise makes no database", "[cli]") {
  const auto refusal = [&](const Outcome& outcome) {
    CHECK(outcome.status == 2);
    CHECK_FALSE(std::filesystem::exists(database));
    return outcome.err;
  };
  const Words advise{"advise", "--shape", "64", "--batch", "4"};
  CHECK_CONTAINS(refusal(run(advise, {"--density", "0.5,,0.1"})), "--density takes a number");
  CHECK_CONTAINS(refusal(run(advise, {"--block", "16,big"})), "--block takes");
  CHECK_CONTAINS(refusal(run(advise, {"--tf32", "--dtype", "f16"})),
                 "tf32 applies to the type f32");
  CHECK_CONTAINS(refusal(run({"advise", "--shape", "64", "--batch", "4,64"})), "one batch");
  CHECK_CONTAINS(refusal(on_grid("explain", {"--arch", "sm_80", "--device", "cuda"})), "either");
}

}  // namespace maskforge::test
