#include <nlohmann/json.hpp>
#include <sstream>

#include "support/catch.h"
#include "support/scratch.h"

namespace maskforge::test {
namespace {

using nlohmann::json;
using Words = std::vector<std::string>;

Words operator+(Words words, const Words& more) {
  words.insert(words.end(), more.begin(), more.end());
  return words;
}

json json_of(const Words& words) {
  const Outcome outcome = run_simulated(words + Words{"--json"});
  CAPTURE(outcome.err);
  REQUIRE(outcome.status == 0);
  return json::parse(outcome.out);
}

struct Model {
  Scratch scratch;
  std::string grid = scratch.write("model/fc1.txt", "1 0\n0 1\n1 1\n");
  std::string weights = scratch.write_npy("w.npy", {2, 4}, {1, 2, 0, 0, 3, 4, 0, 0});
  std::string x = scratch.write_npy("x.npy", {2, 4}, {1, 2, 3, 4, 5, 6, 7, 8});
  std::string y = scratch / "y.npy";
  std::string database = scratch / "model.db";
  Words tune{"tune",     scratch / "model", "--grid", "--block", "32",
             "--effort", "quick",           "--db",   database};
  Words run{"run", weights, "--block", "2", "--output", y, "--db", database};
  Words emit{"emit", grid, "--grid", "--block", "32", "--batch", "4096"};

  Model() { scratch.write("model/fc2.txt", "1 0 0\n0 0 0\n"); }
};

}  // namespace

TEST_CASE_METHOD(Model, "tune stores what db list and db show then print", "[cli]") {
  const json first = json_of(tune + Words{"--batch", "1,12"});
  REQUIRE(first["results"].size() == 4);
  CHECK(first["results"][1]["batch"] == 16);
  CHECK(first["results"][2]["name"] == "fc2");
  for (const json& result : first["results"]) CHECK(result["status"] == "tuned");
  const json second = json_of(tune + Words{"--batch", "1,12", "--verify"});
  for (const json& result : second["results"]) CHECK(result["status"] == "cached");
  CHECK(second["compiles"] == 0);
  CHECK(second["trials"] == 0);

  const json winners = json_of({"db", "list", "--db", database});
  REQUIRE(winners.size() == 4);
  for (const char* key : {"mask_hash", "arch", "batch", "family", "time_us"})
    CHECK(winners[0].contains(key));
  CHECK(json_of({"db", "list", "--all-layouts", "--db", database}).size() == 8);
  const std::string hash = first["results"][0]["mask_hash"];
  const json shown = json_of({"db", "show", "fc1", "--db", database});
  REQUIRE(shown.size() == 2);
  CHECK(shown == json_of({"db", "show", hash.substr(0, 8), "--db", database}));
  CHECK(shown[0]["winners"][0]["config"] == shown[0]["trials"][0]["config"]);
  CHECK_CONTAINS(run_simulated({"db", "list", "--db", database}).out, "96x64");
  CHECK_CONTAINS(run_simulated({"db", "show", "fc2", "--db", database}).out,
                 "Winner in the layout dense");
}

TEST_CASE_METHOD(Model, "tune --verify finds a stored kernel that has gone wrong", "[cli]") {
  json_of(tune + Words{"--batch", "1", "--compact"});
  const Variable fault("MASKFORGE_TEST_FAULT", "wrong:#include");
  const Outcome outcome = run_simulated(tune + Words{"--batch", "1", "--compact", "--verify"});
  CHECK(outcome.status == 1);
  CHECK_CONTAINS(outcome.err, "the stored kernel of 'fc1' at batch 1 is wrong");
}

TEST_CASE_METHOD(Model, "files that differ only in their extension get different names", "[cli]") {
  scratch.write("model/fc1.csv", "1,1\n");
  const json results = json_of(tune + Words{"--batch", "1"})["results"];
  CHECK(results[0]["name"] == "fc1.csv");
  CHECK(results[1]["name"] == "fc1.txt");
  CHECK(results[2]["name"] == "fc2");
}

TEST_CASE_METHOD(Model, "tune shows progress, and says when dense wins", "[cli]") {
  const Variable dense_wins("MASKFORGE_TEST_DENSE_WINS", "1");
  const Outcome outcome = run_simulated(tune + Words{"--batch", "4"});
  CHECK_CONTAINS(outcome.err, "[2/2]");
  CHECK_CONTAINS(outcome.out, "Dense is fastest in 2 of 2 cases");
  CHECK(json_of(tune + Words{"--batch", "4", "--compact"})["results"][0]["layout"] == "bsr");
}

TEST_CASE_METHOD(Model, "with --json, tune's progress is JSON lines", "[cli]") {
  std::istringstream lines(run_simulated(tune + Words{"--batch", "4", "--json"}).err);
  int done = 0;
  for (std::string line; std::getline(lines, line);) {
    if (!line.starts_with('{')) continue;
    const json step = json::parse(line);
    CHECK(step["total"] == 2);
    CHECK(step["batch"] == 4);
    done += step["done"].get<int>();
  }
  CHECK(done == 1 + 2);
}

TEST_CASE_METHOD(Model, "tune says where a layer's one layout is slower than dense", "[cli]") {
  json_of(tune + Words{"--batch", "1,2"});
  const Variable dense_wins("MASKFORGE_TEST_DENSE_WINS", "1");
  const Words all = tune + Words{"--batch", "1,2,4"};
  CHECK_CONTAINS(run_simulated(all).out, "Dense would be faster in 2 of 6 cases");
  CHECK_CONTAINS(run_simulated(all + Words{"--layouts", "2"}).out, "Dense is fastest in 2 of 6");
  CHECK_FALSE(contains(run_simulated(all + Words{"--compact"}).out, "Dense"));
}

TEST_CASE_METHOD(Model, "run computes the product and its epilogue", "[cli]") {
  CHECK(json_of(run + Words{"--input", x})["origin"] == "heuristic");
  CHECK(read_npy(y) == std::vector<double>{5, 11, 17, 39});
  CHECK(json_of({"db", "list", "--misses", "--db", database})[0]["names"][0] == "w");

  const Words epilogue{"--input",      x,
                       "--dtype",      "f64",
                       "--activation", "relu",
                       "--on-miss",    "tune",
                       "--bias",       scratch.write_npy("b.npy", {2}, {-10, 1}),
                       "--residual",   scratch.write_npy("r.npy", {2, 2}, {-1, -2, -3, -4})};
  CHECK(json_of(run + epilogue)["origin"] == "tuned");
  CHECK(read_npy(y) == std::vector<double>{-1, 10, 4, 36});
  CHECK_CONTAINS(read_text(y), "'<f8'");

  // Any batch runs on the tuned points, and is no miss.
  json_of({"tune", weights, "--block", "2", "--dtype", "f16", "--batch", "16", "--effort", "quick",
           "--db", database});
  CHECK(json_of(run + Words{"--input", x, "--dtype", "f16", "--on-miss", "fail"})["batch"] == 16);

  CHECK(json_of(run + Words{"--input", scratch.write_npy("none.npy", {0, 4}, {})})["shape"] ==
        json{0, 2});
  CHECK(run_simulated(run + Words{"--input", x, "--on-miss", "fail"}).status == 1);
}

#if MASKFORGE_HAS_CUDA

TEST_CASE_METHOD(Model, "emit prints a source and compiles it, with no GPU", "[cli]") {
  const Outcome outcome = run_maskforge(
      emit + Words{"--arch", "sm_90a", "--family", "panel", "--cubin", scratch / "k.cubin"});
  CHECK(outcome.status == 0);
  CHECK_CONTAINS(outcome.out, "#include \"templates/linear/panel.cuh\"");
  CHECK_CONTAINS(outcome.out, "u32 steps[] = {");
  CHECK(read_text(scratch / "k.cubin").starts_with("\177ELF"));
  CHECK_CONTAINS(run_maskforge(emit + Words{"--arch", "sm_75"}).out, "templates/linear/fma.cuh");

  const Variable missing("MASKFORGE_NVRTC", "/no/such/libnvrtc.so");
  const Outcome failed =
      run_maskforge(emit + Words{"--arch", "sm_80", "--cubin", scratch / "k.cubin"});
  CHECK(failed.status == 1);
  CHECK_CONTAINS(failed.err, "cannot load NVRTC");
  const json report = json::parse(run_maskforge({"doctor", "--json", "--db", database}).out);
  CHECK(report["checks"]["nvrtc"]["ok"] == false);
}

#else

TEST_CASE_METHOD(Model, "a build without CUDA emits CUDA, and says why it does no more", "[cli]") {
  CHECK_CONTAINS(run_maskforge(emit + Words{"--arch", "sm_75"}).out, "templates/linear/fma.cuh");
  for (const Words& words : {emit + Words{"--arch", "sm_80", "--cubin", scratch / "k.cubin"},
                             tune + Words{"--batch", "1", "--device", "cuda"}}) {
    const Outcome failed = run_maskforge(words);
    CHECK(failed.status == 1);
    CHECK_CONTAINS(failed.err, "this build has no GPU back end");
  }
}

#endif

TEST_CASE_METHOD(Model, "doctor reports each part, and changes nothing", "[cli]") {
  const json report = json::parse(run_maskforge({"doctor", "--json", "--db", database}).out);
  const json& checks = report["checks"];
  CHECK(checks["cpu"]["ok"] == true);
  CHECK(checks[MASKFORGE_HAS_CUDA ? "nvrtc" : "cuda"]["ok"] == (MASKFORGE_HAS_CUDA != 0));
  CHECK((report["device"] == "cpu") != checks.contains("cuda:0"));
  CHECK(report["can_tune"] == checks[report["device"] == "cpu" ? "llvm" : "nvrtc"]["ok"]);
  CHECK_FALSE(std::filesystem::exists(database));
}

TEST_CASE_METHOD(Model, "bad input gets one message and status 2, and changes no database",
                 "[cli]") {
  if (GENERATE(false, true)) json_of(tune + Words{"--batch", "1"});
  const auto state = [&] {
    return std::filesystem::exists(database) ? read_text(database) : "absent";
  };
  const std::string before = state();
  const Words tune_2 = tune + Words{"--batch", "2"};
  const std::vector<std::pair<Words, std::string>> cases{
      {tune_2 + Words{scratch / "absent.txt"}, "absent.txt: No such file"},
      {tune_2 + Words{scratch.write("ragged.txt", "1 0\n1\n")}, "ragged.txt: line 2"},
      {tune_2 + Words{scratch.write("cut.npy", read_text(weights).substr(0, 140))}, "cut short"},
      {tune_2 + Words{"--dtype", "int3"}, "unknown type 'int3'"},
      {tune_2 + Words{"--activation", "mish"}, "unknown activation 'mish'"},
      {tune_2 + Words{"--op", "pool"}, "unknown operation 'pool'"},
      {tune_2 + Words{"--budget", "soon"}, "--budget takes a number"},
      {tune_2 + Words{"--fast"}, "unknown argument '--fast'"},
      {tune, "--batch is required"},
      {tune + Words{"--batch", "1,,2"}, "--batch takes a whole number"},
      {tune + Words{"--batch", "0"}, "not '0'"},
      {{"tune", grid, "--batch", "1", "--block", "0x4", "--db", database}, "--block takes"},
      {{"tune", grid, "--batch", "1", "--grid", "--db", database}, "--grid needs --block"},
      {{"tune", grid, "--batch", "1", "--block", "1", "--db", weights}, "not a database"},
      {run + Words{"--input", scratch.write_npy("narrow.npy", {1, 2}, {1, 2})},
       "(1, 2), but the weights are 2x4"},
      {run + Words{"--input", scratch / "narrow.npy"}, "add --transpose"},
      {run + Words{"--input", grid}, "not a .npy file"},
      {run + Words{"--input", x, "--bias", x}, "must be (2)"},
      {{"run", weights, "--block", "2", "--input", x, "-o", scratch / "absent/y.npy", "--db",
        database},
       "cannot write"},
      {{"run", weights, "--block", "2", "--input", x, "-o", database, "--db", database},
       "would overwrite"},
      {emit + Words{"--arch", "sm_61"}, "unknown architecture 'sm_61'"},
      {emit + Words{"--arch", "sm_80", "--family", "panel"}, "no source for this problem"},
      {{"db", "list", "--db", scratch / "absent.db"}, "no such file"},
      {{"db", "show", "fc9", "--db", database}, "database"},
      {{"db"}, "subcommand"},
      {{"tunee"}, "unknown argument 'tunee'"}};
  for (const auto& each : cases) {
    const Outcome outcome = run_simulated(each.first);
    CAPTURE(each.first);
    CHECK(outcome.status == 2);
    CHECK_CONTAINS(outcome.err, each.second);
    CHECK(std::ranges::count(outcome.err, '\n') == 1);
    CHECK(outcome.out.empty());
    CHECK((state() == before));
  }
}

}  // namespace maskforge::test
