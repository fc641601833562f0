#include "io/matrix_file.h"
#include "maskforge/patterns.h"
#include "support/catch.h"
#include "support/scratch.h"

namespace maskforge::test {
namespace {

std::string mask_output(std::vector<std::string> arguments) {
  arguments.insert(arguments.begin(), "mask");
  const Outcome outcome = run_maskforge(arguments);
  CAPTURE(outcome.err);
  REQUIRE(outcome.status == 0);
  return outcome.out;
}

std::string mask_refusal(std::vector<std::string> arguments) {
  arguments.insert(arguments.begin(), "mask");
  const Outcome outcome = run_maskforge(arguments);
  CHECK(outcome.status == 2);
  return outcome.err;
}

}  // namespace

TEST_CASE("mask info detects the block, and shows the fill at other sizes", "[cli]") {
  const Scratch scratch;
  const std::string file = scratch.write("a.txt", "My mask\n1100\n1100\n0011\n0011\n");
  const Outcome outcome = run_maskforge({"mask", "info", file});
  CHECK_CONTAINS(outcome.err, "a.txt: line 1 is taken for a title");
  CHECK_CONTAINS(outcome.err, "detected blocks of 2x2");
  CHECK_CONTAINS(outcome.out, "4x4       1   100.0%   50.0%");
  CHECK_CONTAINS(mask_output({"info", file, "--block", "4", "--json"}),
                 "\"fill\": 0.5,\n  \"sizes\"");
}

TEST_CASE("mask make passes each pattern its flags", "[cli]") {
  const Scratch scratch;
  const Shape shape{64, 64};
  const Shape block{4, 4};
  const auto check = [&](std::vector<std::string> words, const Mask& expected) {
    words.insert(words.begin(),
                 {"make", "--shape", "64", "--block", "4", "--seed", "3", "-o", scratch / "a.npz"});
    CHECK_CONTAINS(mask_output(words), expected.hash());
    CHECK(Mask::load(scratch / "a.npz").hash() == expected.hash());
  };
  using namespace patterns;
  check({"uniform"}, uniform(shape, block, 0.25, 3));
  check({"equal_rows", "--density", "0.5"}, equal_rows(shape, block, 0.5, 3));
  check({"banded", "--width", "5"}, banded(shape, block, 5));
  check({"banded", "--density", "0.18"}, banded(shape, block, 4));
  check({"block-diagonal", "--density", "0.125"}, block_diagonal(shape, block, 8));
  check({"barabasi-albert", "--links", "2"}, barabasi_albert(shape, block, 2, 3));
  check({"watts-strogatz", "--density", "0.3", "--rewire", "0.5"},
        watts_strogatz(shape, block, 2, 0.5, 3));
  check({"butterfly", "--density", "1"}, butterfly(shape, block, 4));
  check({"causal"}, causal(shape, block));
  check({"sliding-window", "--window", "9", "--sinks", "2"}, sliding_window(shape, block, 9, 2));
  check({"strided"}, strided(shape, block, 8));
  check({"longformer", "--window", "8"}, longformer(shape, block, 8, 1));
  check({"bigbird", "--window", "8", "--globals", "5", "--random", "2"},
        bigbird(shape, block, 8, 5, 2, 3));
  check({"sliding-tile", "--video", "3x4x5", "--tile", "1x2x2", "--window", "1x2x4"},
        sliding_tile(shape, block, {3, 4, 5}, {1, 2, 2}, {1, 2, 4}));
  check({"radial", "--video", "8x2x4", "--width", "2"}, radial(shape, block, {8, 2, 4}, 2));
  CHECK_CONTAINS(mask_refusal({"make", "radial", "--shape", "8", "--block", "2", "--video", "2x4",
                               "-o", scratch / "b.npy"}),
                 "--video takes FRAMESxHEIGHTxWIDTH");

  CHECK_CONTAINS(mask_refusal({"make", "causal", "--shape", "8", "--block", "2", "--window", "4",
                               "-o", scratch / "b.npy"}),
                 "--window does not apply to the pattern causal");
  CHECK_FALSE(std::filesystem::exists(scratch / "b.npy"));
}

TEST_CASE("mask convert keeps the values, unless asked for the mask", "[cli]") {
  const Scratch scratch;
  const std::string file = scratch.write(
      "a.mtx", "%%MatrixMarket matrix coordinate real general\n1 4 2\n1 1 0.1\n1 2 0\n");
  const std::string out = scratch / "b.csv";
  CHECK_CONTAINS(run_maskforge({"mask", "convert", file, "-o", out}).err, "1 stored zeros");
  CHECK(read_text(out) == "0.1,0,0,0\n");
  mask_output({"convert", file, "--pattern", "-o", out});
  CHECK(read_text(out) == "1,1,0,0\n");
  mask_output({"convert", file, "--to-grid", "-o", out});
  CHECK(read_text(out) == "1,0\n");
  mask_output({"convert", out, "--grid", "--block", "2x1", "-o", out});
  CHECK(read_text(out) == "1,0\n1,0\n");
}

TEST_CASE("mask prune writes the mask or the weights", "[cli]") {
  const Scratch scratch;
  const std::string file = scratch.write_npy("w.npy", {2, 4}, {1, 1, -9, 1, 3, 3, 1, 2});
  const std::string out = scratch / "m.txt";
  mask_output({"prune", file, "--block", "1x2", "--density", "0.5", "-o", out});
  CHECK(read_text(out) == "0 0 1 1\n1 1 0 0\n");
  mask_output(
      {"prune", file, "--block", "1x2", "--density", "0.5", "--values", "-o", scratch / "p.npy"});
  CHECK(read_npy(scratch / "p.npy") == std::vector<double>{0, 0, -9, 1, 3, 3, 0, 0});
  CHECK_CONTAINS(mask_refusal({"prune", file, "--density", "0.5", "-o", out}),
                 "--block is required");
}

TEST_CASE("mask prune costs nothing for the empty places of a block", "[cli]") {
  const Scratch scratch;
  const std::string banner = "%%MatrixMarket matrix coordinate real general\n";
  // The two blocks have 2^35 places.
  const std::string file = scratch.write("a.mtx", banner + "131072 262144 2\n1 1 2\n9 200000 -3\n");
  const std::string out = scratch / "b.mtx";
  mask_output({"prune", file, "--block", "131072", "--density", "0.5", "--values", "-o", out});
  CHECK(read_text(out) == banner + "131072 262144 1\n9 200000 -3\n");
}

TEST_CASE("a manifest's layer keeps its entries, and --block beats its own", "[cli]") {
  const Scratch scratch;
  scratch.write("w.txt", "5 0 0 0\n0 0 0 7\n");
  const std::string manifest =
      scratch.write("m.json", R"({"defaults": {"block": 2}, "layers": [{"file": "w.txt"},
                    {"name": "g", "file": "w.txt", "grid": true, "cols": [4, 8]}]})");
  CHECK_CONTAINS(mask_output({"info", manifest + ":w", "--json"}),
                 "\"entries\": 2,\n  \"fill\": 0.25,");
  const std::string out = scratch / "out.txt";
  mask_output({"prune", manifest + ":w", "--block", "1x2", "--density", "0.25", "-o", out});
  CHECK(read_text(out) == "0 0 0 0\n0 0 1 1\n");
  mask_output({"prune", manifest + ":g", "--block", "2", "--density", "1", "--values", "-o", out});
  CHECK(read_text(out) == "0 0 0 0\n0 0 0 0\n0 0 7.0 7.0\n0 0 7.0 7.0\n");
  CHECK_CONTAINS(mask_refusal({"info", manifest + ":g", "--block", "4"}), "--block cannot change");
}

TEST_CASE("mask show draws the blocks, and a name stays text", "[cli]") {
  const Scratch scratch;
  const std::string file = scratch.write("<a>&.txt", "101\n011\n");
  CHECK_CONTAINS(mask_output({"show", file}), "│██  ██│\n│  ████│\n");
  const std::string wide = scratch.write("wide.txt", "111111000001\n");
  CHECK_CONTAINS(mask_output({"show", wide, "--size", "8"}), "│███  ▒│\n");

  mask_output({"show", file, "-o", scratch / "a.svg"});
  CHECK_CONTAINS(read_text(scratch / "a.svg"), "<title>&#60;a&#62;&#38;: 2x3");
  CHECK_CONTAINS(read_text(scratch / "a.svg"), "d=\"M0 0h1v1h-1zM2 0h1v1h-1zM1 1h2v1h-2z\"");
  mask_output({"show", scratch.write("größe.txt", "10\n"), "-o", scratch / "a.svg"});
  CHECK_CONTAINS(read_text(scratch / "a.svg"), "<title>größe: 1x2");
  mask_output({"show", file, "--size", "30", "-o", scratch / "a.png"});
  CHECK(read_text(scratch / "a.png").substr(12, 12) == std::string("IHDR\0\0\0\x1e\0\0\0\x14", 12));
  CHECK_CONTAINS(mask_refusal({"show", file, "-o", scratch / "a.jpg"}), ".png or .svg");
}

}  // namespace maskforge::test
