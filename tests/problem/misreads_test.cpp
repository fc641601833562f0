// Files that could be read as another mask than their author meant.

#include <limits>

#include "maskforge/mask.h"
#include "support/catch.h"
#include "support/scratch.h"

namespace maskforge::test {

TEST_CASE("rising numbers beside a grid of bits are refused", "[problem]") {
  const Scratch scratch;
  const auto load = [&](std::string_view text) { return Mask::load(scratch.write("m.csv", text)); };
  CHECK_REFUSED(load("0.0,1.0,2.0\n1,0,1\n0,1,1\n"), "the first row rises");
  CHECK_REFUSED(load("0,32,64\n1,0,1\n0,1,1\n"), "the first row rises");
  CHECK_REFUSED(load("layer,a,b,c\n4,1,0,1\n5,0,1,1\n6,1,1,0\n"), "the first column rises");
  CHECK_REFUSED(load("   a  b  c\n0  1  0  1\n2  0  1  1\n3  0  1  1\n"), "the first column rises");
  CHECK(load("0,32,64\n7,0,3\n0,5,1\n").shape() == Shape{3, 3});
}

TEST_CASE("rows that span lines are refused, and hollow lines are reported", "[problem]") {
  const Scratch scratch;
  CHECK_REFUSED(Mask::load(scratch.write("m.txt", "[\n [\n  1,\n  0\n ],\n [\n  0,\n  1\n ]\n]\n")),
                "line 6: a row is spread");
  CHECK_CONTAINS(run_maskforge({"mask", "info", scratch.write("m.csv", "1,0,1\n,,\n0,1,1\n")}).err,
                 "line 2 has only separators");
}

TEST_CASE("an additive attention mask is not read as its complement", "[problem]") {
  const Scratch scratch;
  using Limits = std::numeric_limits<float>;
  const float hidden = GENERATE(-Limits::infinity(), Limits::lowest(), -1e4F);
  CHECK_REFUSED(Mask::load(scratch.write_npy("m.npy", {2, 2}, {0, hidden, 0, 0})), "additive");
}

TEST_CASE("a dead output row does not hide the block", "[problem]") {
  const Scratch scratch;
  std::vector<float> weights(256 * 64);
  for (int i = 0; i < 256 * 64; ++i) {
    const int row = i / 64;
    if ((row / 32 + i % 64 / 32) % 2 == 0 && row != 5) weights[i] = 0.5;
  }
  CHECK(Mask::load(scratch.write_npy("w.npy", {256, 64}, weights)).block() == Shape{32, 32});
}

}  // namespace maskforge::test
