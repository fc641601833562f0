#include "base/json.h"
#include "io/formats/matrix_market.h"
#include "io/formats/smtx.h"
#include "io/formats/text_grid.h"
#include "samples.h"

namespace maskforge::test {
namespace {

Matrix grid(std::string_view text, Content content = Content::values) {
  return parse_text_grid(Lines(bytes_of(text)), content);
}

Matrix market(std::string_view kind_and_rest, Content content = Content::values) {
  const std::string text = fmt::format("%%MatrixMarket matrix {}", kind_and_rest);
  return parse_matrix_market(Lines(bytes_of(text)), content).to_matrix();
}

Matrix smtx(std::string_view text) {
  return parse_smtx(Lines(bytes_of(text)), Content::values).to_matrix();
}

std::string gzipped(std::string_view text) {
  return std::string(text_of(format_gzip(bytes_of(text))));
}

std::string utf16(std::string_view text) {
  std::string wide = "\xff\xfe";
  for (const char letter : text) wide += {letter, '\0'};
  return wide;
}

}  // namespace

TEST_CASE("a grid as people save it is the clean one", "[problem]") {
  const std::string text = GENERATE(
      as<std::string>{}, "1 0 1\n0 1 1\n1 0 0\n", "101\n011\n100",
      "\xef\xbb\xbf"
      "1,0,1\r\n0,1,1\r\n1,0,0\r\n",
      "1;0;1;\r0;1;1;\r;;;\r1;0;0;\r", "1\t0\t1\t\n0 1\t1\n1\t0\t0\n\x1a",
      "  1   0 1 \n\n0, 1, 1\n1,\t0,\t0\n",
      "# note\n1 0 1 # note\n% note\n0,1,1,# note\n// note\n1 0 0\n",
      "True,FALSE,true\n\"0\",'1',+1\n1.0,-0.0,0e0\n", "1,0;0,0;1,0\n0;1;1\n1;0;0\n",
      "Layer 3\n\na,b,c\n1,0,1\n0,1,1\n1,0,0\n", "sep=;\n1;0;1\n0;1;1\n1;0;0\n",
      "0,1,2\n1,0,1\n0,1,1\n1,0,0\n", ",0,1,2\n0,1,0,1\n1,0,1,1\n2,1,0,0\n",
      "   0  1  2\n0  1  0  1\n1  0  1  1\n2  1  0  0\n", "id,a,b,c\n1,1,0,1\n2,0,1,1\n3,1,0,0\n",
      "\"x, y\",1,0,1\nb,0,1,1\nc,1,0,0\n", "[[1 0 1]\n [0 1 1]\n [1 0 0]]\n",
      "\"1,0,1\"\n\"0,1,1\",,\n\"1,0,0\"\n", "'1 0 1'\n\"[0, 1, 1]\",\n\"\"\"1\"\";0;0\"\n",
      "\t1 0 1\n\t\t0,1,1\n1 0 0\n", "0,1,2,3\n1,1,0,1\n2,0,1,1\n3,1,0,0\n", "   101\n0 1 1\n'100'",
      "\"\",\"V1\",\"V2\",\"V3\"\n\"1\",1,0,1\n\"2\",0,1,1\n\"3\",1,0,0\n",
      "\"V1\" \"V2\" \"V3\"\n\"1\" 1 0 1\n\"2\" 0 1 1\n\"3\" 1 0 0\n",
      utf16("1\t0\t1\r\n0\t1\t1\r\n1\t0\t0\r\n"), gzipped("101\n01") + gzipped("1\n100\n"));
  CAPTURE(text);
  const Matrix matrix = grid(text);
  CHECK(rows_of(matrix) == Rows{{1, 0, 1}, {0, 1, 1}, {1, 0, 0}});
  CHECK(mask_of(matrix, {}).hash() == Mask({3, 3}, {1, 1}, {0, 2, 4, 5}, {0, 2, 1, 2, 0}).hash());
  CHECK_FALSE(matrix.traits.dtype);
}

TEST_CASE("a grid holds weights, and says what it passed over", "[problem]") {
  const Matrix matrix = grid("Gates\n0,5;0\n10;-2,125\n");
  CHECK(rows_of(matrix) == Rows{{0.5, 0}, {10, -2.125}});
  CHECK(matrix.traits.dtype == DType::f64);
  CHECK(matrix.traits.notes == std::vector<std::string>{"line 1 is taken for a title or header"});
  CHECK(rows_of(grid("1 2\n3 4\n")) == Rows{{1, 2}, {3, 4}});
}

TEST_CASE("a grid that could be misread is refused with its line", "[problem]") {
  CHECK_REFUSED(grid("1 0\r\n\r\n1 0 1\r\n"),
                "line 3: it has 3 entries, but the rows above have 2");
  CHECK_REFUSED(grid("1 0\n1 x\n"), "line 2: 'x' is not 0 or 1");
  CHECK_REFUSED(grid("1 x 0\n1 1 0\n"), "line 1: 'x' is not 0 or 1");
  CHECK_REFUSED(grid("O 1 0\n1 1 0\n"), "line 1: 'O' is not 0 or 1");
  CHECK_REFUSED(grid("01l0\n0110\n"), "line 1: '01l0'");
  CHECK_REFUSED(grid("#N/A,1\n1,0\n"), "line 1: '#N/A'");
  CHECK_REFUSED(grid(",1,0\n1,0,1\n"), "line 1: entry 1 is empty");
  CHECK_REFUSED(grid("1\t0\n1\t\t1\n"), "line 2: entry 2 is empty");
  CHECK_REFUSED(grid("a,b,c\n1,0,\n0,1,\n"), "line 2: entry 3 is empty");
  CHECK_REFUSED(grid("1 0\n11 10\n"), "line 2: '11' is not 0 or 1; separate all entries or none");
  CHECK_REFUSED(grid("0 -inf\n0 0\n"), "line 1: '-inf' is no finite number");
  CHECK_REFUSED(grid("1e-999 1\n"), "line 1: '1e-999' is out of the range");
  CHECK_REFUSED(grid("1;0\n1,234;0\n"), "line 2: '1,234' has a comma that may mark decimals");
  CHECK_REFUSED(grid("0,1,2\n5,7,9\n"), "line 1: the first row is unlike the others");
  CHECK_REFUSED(grid("a,b,c\n,1,0\n,0,1\n"), "line 2: entry 1 is empty");
  CHECK_REFUSED(grid("a\tb\tc\n1\t0\t\n0\t1\t\n"), "line 2: entry 3 is empty, but line 1 names");
  CHECK_REFUSED(grid("1\t0\n\t1\t0\n"), "line 2: entry 1 is empty");
  CHECK_REFUSED(grid("\"1,0\"\n\"0,5\"\n"), "line 2: '\"0,5\"' may be one number or a row of two");
  CHECK_REFUSED(grid("a,b,c\n,0,1\n0,1,1\n1,1,0\n"), "line 2: entry 1 is empty");
  CHECK_REFUSED(grid(",0,1\n0,1,1\n1,1,0\n1,0,0\n"), "line 1: entry 1 is empty");
  CHECK_REFUSED(grid("a,b,note\n1,0,ok\n0,1,ok\n"), "line 2: 'ok' is not");
  CHECK_REFUSED(grid("q,n/a,1\nk,0,1\n"), "line 1: 'n/a' is not");
  CHECK_REFUSED(grid("q,1,0,1\nk,0,1\n"), "line 2: it has 2 entries");
  CHECK_REFUSED(grid("Shape 2 4\n1 0 1 1\n0 1 1 0\n"), "line 1: 'Shape' is not");
  CHECK_REFUSED(grid("q,1,1\nk,0,1\nTotal,1,2\n"), "line 3: the row 'Total' may add up");
  CHECK_REFUSED(grid(",a,b\nq,1,1\nk,0,1\nAll,1,2\n"), "line 4: the row 'All' may add up");
  CHECK_REFUSED(grid(",a,b\nq,1,1\nk,0,1\nGrand Total,1,2\n"), "'Grand Total' may add up");
  CHECK_REFUSED(grid(",a,b,Total\nq,1,1,2\nk,0,1,1\n"), "the column 'Total' may add up");
  CHECK_REFUSED(grid("# only a note\n"), "no rows");
  CHECK_REFUSED(grid(gzipped("1 0\n").substr(0, 14)), "cut short");
}

TEST_CASE("a grid that is set in by empty fields is refused", "[problem]") {
  const std::string text =
      GENERATE(as<std::string>{}, "Layer 3\n\t\t1\t0\t1\n\t\t0\t1\t1\n\t\t1\t0\t0\n",
               "\t\t0\t1\t2\n\t0\t1\t0\t1\n\t1\t0\t1\t1\n\t2\t1\t0\t0\n",
               ",a,b,c\n,1,0,1\n,0,1,1\n,1,0,0\n");
  CAPTURE(text);
  CHECK_REFUSED(grid(text), "entry 1 is empty; write 0, or remove the empty column or the indent");
}

TEST_CASE("a long Matrix Market file's entries are counted exactly", "[problem]") {
  Random random(GENERATE(range(0, 6)));
  const i64 entries = 1 + random.below(60000);
  const i64 rarity = i64{1} << 2 * random.below(7);
  std::string body;
  for (i64 i = 0; i < entries; ++i) {
    constexpr std::array kBefore{"\n", "% 1 1\n", " ", ",;\r\n", "\t#\n"};
    if (random.below(rarity) == 0) body += kBefore.at(random.below(kBefore.size()));
    body += fmt::format("{} 1\n", i + 1);
  }
  const auto promising = [&](i64 count) {
    return market(fmt::format("coordinate pattern general\n60000 1 {}\n{}", count, body));
  };
  CHECK(std::ssize(promising(entries).columns) == entries);
  CHECK_REFUSED(promising(entries + 1), fmt::format("but {} follow", entries));
  CHECK_REFUSED(promising(entries - 1),
                fmt::format("line {}: there are more", 2 + std::ranges::count(body, '\n')));
}

TEST_CASE("pandas' numbers for two columns are a header", "[problem]") {
  CHECK(rows_of(grid(",0,1\n0,1,1\n1,1,0\n2,0,0\n")) == Rows{{1, 1}, {1, 0}, {0, 0}});
}

TEST_CASE("a long and wide table loses only its header and labels", "[problem]") {
  const auto table = [](std::string_view more) {
    std::string text;
    for (int col = 0; col < 300; ++col) text += fmt::format(",{}", col);
    text += more;
    for (int row = 0; row < 1100; ++row) {
      text += fmt::format("\n{}", row);
      for (int col = 0; col < (more.empty() ? 300 : 301); ++col) text += col == row ? ",1" : ",0";
    }
    return text;
  };
  const Matrix matrix = grid(table(""));
  CHECK(matrix.shape == Shape{1100, 300});
  CHECK(matrix.columns.size() == 300);
  CHECK_REFUSED(grid(table(",Total")), "the column 'Total' may add up");
}

TEST_CASE("pandas' column numbers may have a word in the corner", "[problem]") {
  CHECK(rows_of(grid("out,0,1,2\n0,1,0,1\n1,0,1,1\n")) == Rows{{1, 0, 1}, {0, 1, 1}});
  for (const std::string header : {",0,32,64", "out,0,32,64", ",Unnamed: 0,1,2"}) {
    const std::string text = header + "\n0,1,0,1\n32,0,1,1\n";
    CHECK_REFUSED(grid(text), "line 1: ");
    CHECK_REFUSED(grid(text), "if this line is a title or column numbers");
  }
}

TEST_CASE("a grid that is marked as values may hold ten", "[problem]") {
  CHECK_REFUSED(grid("10 0\n0 10\n"), "start the file with the line '# values only'");
  CHECK(rows_of(grid("# values only\n10 0\n0 10\n")) == Rows{{10, 0}, {0, 10}});
}

TEST_CASE("two quoted bits are a row, and no decimal", "[problem]") {
  CHECK(rows_of(grid("\"1,0\"\n\"0,1\"\n")) == Rows{{1, 0}, {0, 1}});
}

TEST_CASE("a written grid comes back even if its first row or column looks like names",
          "[problem]") {
  Random random(1);
  constexpr std::array kValues{0.0, 0.0, 1.0, 1.0, 2.0, 3.0, 10.0, 0.5};
  for (int round = 0; round < 2000; ++round) {
    Matrix matrix =
        matrix_of(Mask({1 + random.below(3), 1 + random.below(3)}, {3, 3}, {0, 1}, {0}), false);
    while (matrix.values.size() < matrix.columns.size()) {
      matrix.values.push_back(kValues.at(random.below(kValues.size())));
    }
    const std::string text = format_text_grid(matrix, " ,\t"[round % 3]);
    CAPTURE(text);
    REQUIRE(rows_of(grid(text)) == rows_of(matrix));
  }
}

TEST_CASE("lines keep their numbers across the reader's chunks", "[problem]") {
  std::string text;
  for (int line = 0; line < 200000; ++line) text += "1 0\r\n";
  CHECK(grid(gzipped(text)).shape == Shape{200000, 2});
  CHECK_REFUSED(grid(text + "x 1"), "line 200001:");
}

TEST_CASE("text keeps its letters in every encoding, also across chunks", "[problem]") {
  using namespace std::string_literals;
  const auto [mark, letters, end] = GENERATE(table<std::string, std::string, std::string>({
      {"", "aü😀", "\n"},
      {"\xef\xbb\xbf", "aü😀", "\r\n"},
      {"\xff\xfe", "a\0\xfc\0\x3d\xd8\0\xde"s, "\n\0"s},
      {"\xfe\xff", "\0a\0\xfc\xd8\x3d\xde\0"s, "\0\n"s},
  }));
  std::string bytes = mark;
  std::string expected;
  for (int i = 0; i < 200000; ++i) {
    bytes += letters;
    expected += "aü😀";
  }
  CHECK((Lines(bytes_of(bytes + end)).next() == expected));
  bytes.pop_back();
  CHECK_REFUSED(Lines(bytes_of(bytes)).next(), "cut short inside a character");
}

TEST_CASE("bytes that are no text are refused with their line", "[problem]") {
  CHECK_REFUSED(grid("1 0\r\n0 1\r\n# Gr\xf6\xdf\r\n"), "line 3: the byte 0xf6 is not valid UTF-8");
  CHECK_REFUSED(grid(utf16("1 0\n").substr(2)), "zero bytes; if it is text, save it as UTF-8");
  CHECK_REFUSED(JsonValue::parse("[\n\"\xfc\"]"), "line 2: the byte 0xfc is not valid UTF-8");
  CHECK_REFUSED(JsonValue::parse(utf16("[1]").substr(2)), "zero bytes; save it as UTF-8");
  CHECK(JsonValue::parse(utf16("\"\xfc\"")).string() == "ü");
}

TEST_CASE("Matrix Market has every symmetry, as coordinates and as arrays", "[problem]") {
  CHECK(rows_of(market("coordinate real general\n2 2 3\n2 1 1D1\n1 2 .5\n2 1 +1\n")) ==
        Rows{{0, 0.5}, {11, 0}});
  CHECK(rows_of(market("COORDINATE Pattern Symmetric\r\n%\r\n\r\n2 2 2\r\n2 1\r\n% c\r\n2 2;")) ==
        Rows{{0, 1}, {1, 1}});
  CHECK(rows_of(market("coordinate integer skew-symmetric\n2 2 1\n2 1 3\n")) ==
        Rows{{0, -3}, {3, 0}});
  CHECK(rows_of(market("array real general\n2 3\n1\n2\n3\n4\n5\n6\n")) ==
        Rows{{1, 3, 5}, {2, 4, 6}});
  CHECK(rows_of(market("array real symmetric\n2 2\n1\n2\n3\n")) == Rows{{1, 2}, {2, 3}});
  CHECK(rows_of(market("array real skew-symmetric\n3 3\n1\n2\n3\n")) ==
        Rows{{0, -1, -2}, {1, 0, -3}, {2, 3, 0}});
  CHECK(rows_of(market("array complex hermitian\n2 2\n0 0\n0 2\n3 0\n", Content::pattern)) ==
        Rows{{0, 1}, {1, 1}});
  CHECK(market("coordinate real general\n1 2 1\n1 2 0\n").columns == std::vector{1});
}

TEST_CASE("a Matrix Market file that ends inside an entry is reported", "[problem]") {
  const std::string text = "coordinate real general\n2 2 1\n2 2 1.2345e-0";
  CHECK_CONTAINS(market(text).traits.notes.at(0), "line 3 has no line end");
  for (const char* end : {"\n", "\r", " ", "\n% note"})
    CHECK(market(text + end).traits.notes.empty());
}

TEST_CASE("a bad Matrix Market file is refused with its line", "[problem]") {
  CHECK_REFUSED(market("coordinate real\n"), "line 1: the banner's symmetry");
  CHECK_REFUSED(market("coordinate real general\n2 2 1\n0 1 1\n"),
                "line 3: the entry (0, 1) lies outside");
  CHECK_REFUSED(market("coordinate real general\n2 2 1\n1 1 0,5\n"),
                "line 3: '5' is one field more");
  CHECK_REFUSED(market("coordinate real general\n2 2 1\n1 1\n"), "line 3: a value is missing");
  CHECK_REFUSED(market("coordinate integer general\n2 2 1\n1 1 0.5\n"),
                "line 3: 0.5 is no integer");
  CHECK_REFUSED(market("coordinate pattern general\n2 2 2\n1 1\n"),
                "promises 2 entries, but 1 follow");
  CHECK_REFUSED(market("coordinate pattern general\n2 2 1\n1 1\n2 2\n"), "line 4: there are more");
  CHECK_REFUSED(market("coordinate pattern general\n9 9 2000000000\n"), "too small");
  CHECK_REFUSED(market("array real general\n1000000 1000000\n"), "over the limit");
  CHECK_REFUSED(market("coordinate real symmetric\n2 3 0\n"), "must be square");
  CHECK_REFUSED(market("coordinate real symmetric\n2 2 2\n1 2 1\n2 1 1\n"),
                "line 4: entries lie on both sides");
  CHECK_REFUSED(market("coordinate real skew-symmetric\n2 2 1\n1 1 1\n"), "line 3: the diagonal");
  CHECK_REFUSED(market("coordinate complex general\n1 1 1\n1 1 1 1\n"), "complex");
}

TEST_CASE("a pattern comes back from DLMC's format as it was", "[problem]") {
  Random random(GENERATE(range(0, 20)));
  const Matrix matrix = matrix_of(random_mask(random), false);
  std::string text = fmt::format("% note\n{}, {}, {}\n", matrix.shape.rows, matrix.shape.cols,
                                 matrix.columns.size());
  for (const i64 start : matrix.row_start) text += fmt::format("{} ", start);
  text += "\r\n";
  for (const i32 col : matrix.columns) text += fmt::format("{} ", col);
  CHECK(rows_of(smtx(text)) == rows_of(matrix));
}

TEST_CASE("DLMC's lines may be of any length", "[problem]") {
  std::string text = "%";
  for (int word = 0; word < 300000; ++word) text += " 7";
  text += "\n1, 200000, 200000\n0 200000\n";
  for (int col = 0; col < 199999; ++col) text += fmt::format("{} ", col);
  CHECK(smtx(text + "199999").columns.size() == 200000);
  CHECK_REFUSED(smtx(text + "x"), "line 4: a column index is 'x'");
}

TEST_CASE("a bad DLMC file is refused with its line", "[problem]") {
  CHECK_REFUSED(smtx("2, 2, 2\n0 1 1\n0 1\n"), "line 2: the 3 row offsets must rise from 0 to 2");
  CHECK_REFUSED(smtx("2, 2, 2\n0 1 2\n0 2\n"), "line 3: the entry (1, 2)");
  CHECK_REFUSED(smtx("2, 2, 2\n0 1 2\n0\n"), "cut short");
  CHECK_REFUSED(smtx("2, 2, 2\n0 1 2\n0 1\n0.5 2\n"), "line 4: '0.5' follows");
  CHECK_REFUSED(smtx("60000000, 2, 2\n"), "too small");
}

}  // namespace maskforge::test
