// Files that could be read as another mask than their author meant.

#include <fmt/format.h>

#include <limits>
#include <tuple>

#include "io/formats/array.h"
#include "io/matrix_file.h"
#include "maskforge/patterns.h"
#include "problem/mask/block_detection.h"
#include "samples.h"
#include "support/scratch.h"

namespace maskforge::test {

TEST_CASE("numbers that may be a header or labels are refused, unless marked as values",
          "[problem]") {
  const Scratch scratch;
  std::string text;
  std::string edge;
  std::tie(text, edge) = GENERATE(table<std::string, std::string>({
      {"0,32,64\n1,0,1\n0,1,1\n", "row"},
      {"0,1,2\n1,0,1\n2,1,0\n", "row"},
      {"0,32\nTrue,TRUE\nTrue,True\n", "row"},
      {"7,3,5\n1,0,1\n0,1,1\n", "row"},
      {"768,768,768\n1,0,1\n0,1,1\n", "row"},
      {"2,0,0,3\n0,1,1,0\n", "row"},
      {"1,0,1\nTRUE,FALSE,TRUE\n", "row"},
      {"30,20,40\n0.5,0,1.5\n0,2.5,0\n", "row"},
      {"   a  b  c\n0  1  0  1\n", "column"},
      {"   a  b  c\n0  1  0  1\n1  0  1  1\n", "column"},
      {"layer,a,b,c\n4,1,0,1\n5,0,1,1\n6,1,1,0\n", "column"},
      {"a,b,c\n9,1,0\n4,0,1\n7,1,1\n", "column"},
      {"   a  b  c\n0  1  0  1\n2  0  1  1\n3  0  1  1\n", "column"},
  }));
  CAPTURE(text);
  CHECK_REFUSED(Mask::load(scratch.write("m.csv", text)), "the first " + edge + " is unlike");
  const i64 rows = std::ranges::count(text, '\n') - (contains(text, "a") ? 1 : 0);
  CHECK(Mask::load(scratch.write("m.csv", "# Values only\n" + text)).shape().rows == rows);
}

TEST_CASE("numbers that are no more than like a header are values, and reported", "[problem]") {
  const Scratch scratch;
  const auto read = [&](std::string_view text) {
    return read_matrix(scratch.write("m.csv", text), {}, Content::values);
  };
  CHECK(rows_of(read("0,1\n1,0\n1,1\n")) == Rows{{0, 1}, {1, 0}, {1, 1}});
  CHECK_CONTAINS(read("0,1\n1,0\n1,1\n").traits.notes.at(0), "the first row is taken for values");
  CHECK_CONTAINS(read("0,1,1\n1,0,1\n").traits.notes.at(0), "the first column is taken for values");
  CHECK_CONTAINS(read("0,32,64\n7,0,3\n0,5,1\n").traits.notes.at(0), "could be a header");
  CHECK(rows_of(read("0,1\nTrue,False\nTrue,True\n")) == Rows{{1, 0}, {1, 1}});
  for (const char* top : {"0.0,1.0,2.0\n", "0.9,0.5,0.1\n", "-1,2,3\n", "0,1,5\n", "0,0,2\n"}) {
    CAPTURE(top);
    CHECK_CONTAINS(read(std::string(top) + "1,0,1\n0,1,1\n").traits.notes.at(0),
                   "could be a header");
  }
  CHECK_CONTAINS(read("1,2\n1,0\n0,1\n").traits.notes.at(0), "could be a header");
  CHECK_CONTAINS(read("1,1,0\n2,0,1\n").traits.notes.at(0), "could be labels");
  CHECK(read("01\n10\n").traits.notes.empty());
  CHECK(rows_of(read("My mask\n011\n101\n")) == Rows{{0, 1, 1}, {1, 0, 1}});
  CHECK(read("2,0,0\n0,1,0\n0,0,1\n").traits.notes.empty());
  CHECK(read("0.5,0,0\n0,0,1\n").traits.notes.empty());
}

TEST_CASE("a second header or index is never read as values in silence", "[problem]") {
  const Scratch scratch;
  const auto read = [&](const std::string& text) {
    return read_matrix(scratch.write("m.csv", text), {}, Content::values);
  };
  const std::string bits = "1,0,1,1\n0,1,1,0\n1,1,0,0\n";
  CHECK(read("Encoder mask\n0,1,2,3\n" + bits).shape == Shape{3, 4});
  CHECK(read("Mask of the encoder\n0,1,2,3\n" + bits).shape == Shape{3, 4});
  CHECK_REFUSED(read("a,b,c,d\n0,1,2,3\n" + bits), "line 2: the first row is unlike");
  for (const std::string above : {"Mask of the encoder\n", "a,b,c,d\n"}) {
    CAPTURE(above);
    CHECK_REFUSED(read(fmt::format("{}0,32,64,96\n{}", above, bits)),
                  "line 2: the first row is unlike");
  }
  const std::string twice = ",Unnamed: 0,a,b,c\n0,0,1,0,1\n1,1,0,1,1\n2,2,1,1,0\n3,3,0,0,1\n";
  CHECK_REFUSED(read(twice), "line 2: the first column is unlike");
  CHECK(read("# values only\n" + twice).shape == Shape{4, 4});
  for (const std::string text : {",i,a\n0,0,0.5\n1,1,0\n2,2,1.5\n", ",i,a\n0,0,1\n1,4,0\n2,9,1\n",
                                 ",i,a\n0,0,True\n1,1,True\n"}) {
    CAPTURE(text);
    CHECK_REFUSED(read(text), "line 2: the first column is unlike");
  }
}

TEST_CASE("labels that change seldom are not read as values", "[problem]") {
  const Scratch scratch;
  std::string text = "layer,a,b\n";
  for (int row = 0; row < 4 * 256; ++row) text += fmt::format("{},1,0\n", row / 256);
  CHECK_REFUSED(Mask::load(scratch.write("m.csv", text)), "line 2: the first column is unlike");
}

TEST_CASE("ordinary matrices load, however their numbers are spelled", "[problem]") {
  const Scratch scratch;
  const auto spelled = [](const Rows& rows, std::string_view format) {
    std::string text;
    for (const auto& row : rows) {
      text += fmt::format(fmt::runtime(format), fmt::join(row, " ")) + "\n";
    }
    return text;
  };
  const auto read = [&](const std::string& text) {
    return rows_of(read_matrix(scratch.write("m.txt", text), {}, Content::values));
  };
  const auto square = [](int side, auto value) {
    Rows rows(side, std::vector<double>(side));
    for (int i = 0; i < side * side; ++i) rows[i / side][i % side] = value(i / side, i % side);
    return rows;
  };
  const std::vector<Rows> matrices{
      {{1, 2, 3}, {4, 5, 6}, {7, 8, 9}},
      {{2, 0, 0}, {0, 1, 0}, {0, 0, 1}},
      {{2, 0}, {0.5, 1.5}},
      {{2, 0}, {0, 1}},
      {{0, 255}, {255, 0}},
      {{4, -1, 0}, {-1, 4.5, -1}, {0, -1, 4}},
      {{4, 2, 0}, {2, 4.5, 2}, {0, 2, 4}},
      {{2, 0, 0, 3}, {0, 1, 4, 0}},
      {{0.9, 0.5, 0.1}, {1, 0, 1}},
      square(64, [](int row, int col) { return 64 * row + col; }),
      square(8, [](int row, int col) { return (8 * row + col) / 2.0; }),
      square(64, [](int row, int col) { return row != col ? 0
                                               : row == 0 ? -1
                                                          : 1; })};
  for (const Rows& rows : matrices) {
    CHECK(read(spelled(rows, "{:.18e}")) == rows);
    CHECK(read(spelled(rows, "{:g}")) == rows);
  }
  const Rows toeplitz = square(16, [](int row, int col) { return std::abs(row - col); });
  CHECK(read(spelled(toeplitz, "{:.18e}")) == toeplitz);
  const Rows heavy_top{{2, 0, 0, 3}, {0, 1, 1, 0}};
  CHECK(read(spelled(heavy_top, "{:.18e}")) == heavy_top);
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
  const std::string banner = "%%MatrixMarket matrix ";
  for (const std::string& text :
       {fmt::format("{}array real general\n1 2\n0\n{}\n", banner, hidden),
        fmt::format("{}coordinate real general\n1 2 1\n1 2 {}\n", banner, hidden)}) {
    CHECK_REFUSED(Mask::load(scratch.write("m.mtx", text)), "additive");
  }
  CHECK_REFUSED(Mask::load(scratch.write("m.txt", "0 -1e9\n0 0\n")), "additive");
}

TEST_CASE("an additive mask with a mild fill is refused or reported, in every format",
          "[problem]") {
  const Scratch scratch;
  const std::string name = GENERATE("m.npy", "m.npz", "m.mtx", "m.csv");
  const Content content = GENERATE(Content::pattern, Content::values);
  const auto read = [&](std::vector<double> above_diagonal) {
    write_matrix(
        scratch / name,
        {{3, 3}, {0, 2, 3, 3}, {1, 2, 2}, std::move(above_diagonal), {.dtype = DType::f32}});
    return fmt::format("{}",
                       fmt::join(read_matrix(scratch / name, {}, content).traits.notes, "; "));
  };
  CHECK_REFUSED(read({-100, -100, -100}), "every non-zero is -100, as in an additive");
  CHECK_REFUSED(read({-10, -10, -10}), "additive");
  CHECK_REFUSED(read({-1e4, -2e4, -1e4}), "every non-zero is -10000 or less");
  CHECK_CONTAINS(read({-1, -1, -1}), "if this is an additive");
  CHECK_CONTAINS(read({-100, -200, -100}), "if this is an additive");
  CHECK_FALSE(contains(read({-100, -100, 0.5}), "additive"));
}

TEST_CASE("a narrow table is read as pandas prints it", "[problem]") {
  const Scratch scratch;
  const auto read = [&](const std::string& text) {
    return rows_of(read_matrix(scratch.write("m.txt", text), {}, Content::values));
  };
  const Rows bits{{1, 0}, {0, 1}, {1, 1}};
  CHECK(read("   0  1\n0  1  0\n1  0  1\n2  1  1\n") == bits);
  CHECK(read("   a  b\n0  1  0\n1  0  1\n2  1  1\n") == bits);
  CHECK(read("   0  1\nx  1  0\ny  0  1\nz  1  1\n") == bits);
  CHECK(read("       0      1\n0   True  False\n1  False   True\n2   True   True\n") == bits);
  CHECK(read("     0    1\n0  0.5  0.0\n1  0.0  2.5\n") == Rows{{0.5, 0}, {0, 2.5}});
  CHECK(read("   0\n0  1\n1  0\n2  1\n") == Rows{{1}, {0}, {1}});
  CHECK(read("  0  1\n  1  1\n") == Rows{{0, 1}, {1, 1}});
  CHECK_REFUSED(read("   0  1\n1  1  0\n0  0  1\n1  1  1\n"), "line 2: it has 3 entries");
  CHECK_REFUSED(read("  0 1\n0 1 0\n1 0 1\n"), "line 2: it has 3 entries");
  CHECK_REFUSED(read("1 2 3\n4 5 6 7\n"), "line 2: it has 4 entries");
  CHECK_REFUSED(read("0 1 2 3\n1 0 1\n"), "line 1: the first row is unlike");
  CHECK_REFUSED(read("0 1\n0 1 0\n1 0 1\n"), "line 2: it has 3 entries");
}

TEST_CASE("NaN and the infinities are no entries, in any format or type", "[problem]") {
  const Scratch scratch;
  using Limits = std::numeric_limits<double>;
  const double value = GENERATE(Limits::quiet_NaN(), Limits::infinity(), -Limits::infinity());
  const DType dtype = GENERATE(DType::f16, DType::bf16, DType::f32, DType::f64);
  const Matrix matrix{{2, 2}, {0, 1, 3}, {0, 0, 1}, {0.5, value, -3}, {.dtype = dtype}};
  for (const std::string name : {"m.npy", "m.npz", "m.mtx"}) {
    write_matrix(scratch / name, matrix);
    CHECK_REFUSED(Mask::load(scratch / name), "the entry (1, 0), counted from 0, is");
  }
  const Bytes dense = block_values(matrix, {{2, 2}, {2, 2}, {0, 1}, {0}}, false, dtype);
  const Scalar scalar{dtype == DType::bf16 ? Scalar::Kind::bfloat : Scalar::Kind::real,
                      static_cast<int>(size_of(dtype))};
  const ArrayView by_columns{scalar, {2, 2}, true, dense};
  CHECK_REFUSED(by_columns.to_matrix(Content::pattern), "the entry (0, 1)");
}

TEST_CASE("the chance zeros of quantised weights do not hide the block", "[problem]") {
  const Shape block = GENERATE(Shape{4, 4}, Shape{3, 3}, Shape{1, 16}, Shape{8, 1}, Shape{32, 32});
  const int zeros_per_mille = GENERATE(14, 50, 150);
  const double density = GENERATE(0.1, 0.5, 0.8);
  CAPTURE(block.rows, block.cols, zeros_per_mille, density);
  const Mask mask = patterns::uniform({192, 192}, block, density, 5);
  Random random(7);
  const Mask elements = mask_where(mask.shape(), {1, 1}, [&](i64 row, i64 col) {
    return holds(mask, row, col) && random.below(1000) >= zeros_per_mille;
  });
  CHECK(to_string(natural_block_of_weights(elements)) == to_string(block));
}

TEST_CASE("scattered zeros make no block", "[problem]") {
  const double density = GENERATE(0.1, 0.5, 0.76, 0.8, 0.9);
  const i64 side = GENERATE(16, 192);
  CAPTURE(density, side);
  CHECK(natural_block_of_weights(patterns::uniform({side, side}, {1, 1}, density)) == Shape{1, 1});
}

TEST_CASE("dead rows or columns make no block of scattered zeros", "[problem]") {
  const Shape live = GENERATE(Shape{480, 512}, Shape{512, 480}, Shape{384, 384});
  const Mask scattered = patterns::uniform({512, 512}, {1, 1}, 0.8);
  const Mask elements = mask_where({512, 512}, {1, 1}, [&](i64 row, i64 col) {
    return row < live.rows && col < live.cols && holds(scattered, row, col);
  });
  CHECK(to_string(natural_block_of_weights(elements)) == "1x1");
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
