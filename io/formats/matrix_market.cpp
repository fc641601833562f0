#include "io/formats/matrix_market.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>

#include "base/fields.h"
#include "base/limits.h"
#include "io/formats/npy.h"

namespace maskforge {
namespace {

enum class Field { real, integer, complex, pattern };
enum class Symmetry { general, symmetric, skew, hermitian };

struct Header {
  bool array = false;
  Field field = Field::real;
  Symmetry symmetry = Symmetry::general;
  Shape shape;
  i64 lines = 0;  // of data
};

// Removes the next word, and returns its place among `choices`.
int take_choice(std::string_view& line, std::string_view what,
                std::initializer_list<std::string_view> choices) {
  const std::string_view word = take_word(line, true);
  const auto found = std::ranges::find_if(choices, [&](auto name) { return is_word(word, name); });
  if (found == choices.end()) {
    refuse("the banner's {} is {}, but must be one of {}", what, shown_field(word),
           fmt::join(choices, ", "));
  }
  return static_cast<int>(found - choices.begin());
}

// Passes over a title, and returns what follows the banner's first word.
std::optional<std::string_view> find_banner(Lines& lines) {
  constexpr int kLongestTitle = 32;
  for (int i = 0; i < kLongestTitle; ++i) {
    std::optional<std::string_view> line = lines.next();
    if (!line) break;
    const std::string_view word = take_word(*line, true);
    if (is_word(word, "%%matrixmarket") || is_word(word, "%matrixmarket")) return line;
    if (!word.empty() && is_digit(word.front())) break;
  }
  return std::nullopt;
}

Header parse_banner(std::string_view line) {
  Header header;
  take_choice(line, "object", {"matrix"});
  header.array = take_choice(line, "format", {"coordinate", "array"}) == 1;
  constexpr std::array kFields{Field::real,    Field::real,    Field::integer,
                               Field::integer, Field::complex, Field::pattern};
  header.field = kFields.at(take_choice(
      line, "field", {"real", "double", "integer", "unsigned-integer", "complex", "pattern"}));
  header.symmetry = static_cast<Symmetry>(
      take_choice(line, "symmetry", {"general", "symmetric", "skew-symmetric", "hermitian"}));
  if (header.array && header.field == Field::pattern) refuse("an array cannot be a pattern");
  return header;
}

bool is_comment(std::string_view text) { return text.starts_with('%') || text.starts_with('#'); }

std::optional<std::string_view> next_data(Lines& lines) {
  while (const std::optional<std::string_view> line = lines.next()) {
    const auto first = std::ranges::find_if_not(*line, parts_fields);
    if (first != line->end() && !is_comment({first, line->end()})) return line;
  }
  return std::nullopt;
}

void check_end(std::string_view rest) {
  const std::string_view word = take_word(rest, true);
  if (!word.empty() && !is_comment(word)) {
    refuse("{} is one field more than the banner allows; decimals take a point, not a comma",
           excerpt(word));
  }
}

void parse_size(std::string_view line, Header& header) {
  Shape& shape = header.shape;
  shape.rows = parse_whole(take_word(line, true), "the number of rows");
  shape.cols = parse_whole(take_word(line, true), "the number of columns");
  check_extent("shape", shape);
  if (header.symmetry != Symmetry::general && shape.rows != shape.cols) {
    refuse("a matrix with a symmetry must be square, not {}", to_string(shape));
  }
  if (!header.array) {
    header.lines = parse_whole(take_word(line, true), "the number of entries");
  } else if (header.symmetry == Symmetry::general) {
    header.lines = shape.rows * shape.cols;
  } else {
    header.lines = shape.rows * (shape.rows + (header.symmetry == Symmetry::skew ? -1 : 1)) / 2;
  }
  check_entries(header.lines);
  check_end(line);
}

Header read_header(Lines& lines) {
  const std::optional<std::string_view> banner = find_banner(lines);
  if (!banner) {
    Lines start = lines.restarted();
    refuse(
        "the file must start with a line like '%%MatrixMarket matrix coordinate real general', not "
        "{}",
        shown_field(start.next().value_or("")));
  }
  Header header = lines.naming_line([&] { return parse_banner(*banner); });
  const std::optional<std::string_view> size = next_data(lines);
  if (!size) refuse("the file ends before its size line");
  lines.naming_line([&] { parse_size(*size, header); });
  return header;
}

// A pass that keeps nothing, so that a false promise costs no memory.
void check_line_count(Lines lines) {
  const i64 promised = read_header(lines).lines;
  const i64 size_line = lines.number();
  if (promised > lines.max_bytes() / 2) {
    refuse("the file is cut short: it is too small for the {} entries that line {} promises",
           promised, size_line);
  }
  for (i64 held = 0; held < promised; ++held) {
    if (!next_data(lines)) {
      refuse("the file is cut short: line {} promises {} entries, but {} follow", size_line,
             promised, held);
    }
  }
  if (next_data(lines)) {
    refuse("line {}: there are more than the {} entries that line {} promises", lines.number(),
           promised, size_line);
  }
}

double take_number(std::string_view& line) {
  const std::string_view word = take_word(line, true);
  if (word.empty()) refuse("a value is missing");
  const std::optional<double> value = real_in(word);
  if (!value) refuse("{} is no number", shown_field(word));
  return *value;
}

double take_value(std::string_view& line, Field field) {
  if (field == Field::pattern) return 1;
  const double value = take_number(line);
  if (field == Field::complex) return complex_as_pattern(value, take_number(line));
  if (field == Field::integer && (value != std::floor(value) || std::isinf(value))) {
    refuse("{} is no integer, but the banner says so", value);
  }
  return value;
}

class Body {
 public:
  Body(const Header& header, Content content)
      : header_(header), content_(content), entries_(header.shape, content), row_(first_row(0)) {
    if (header.field == Field::real) entries_.traits().dtype = DType::f64;
    if (!header.array)
      entries_.reserve(header.lines * (header.symmetry == Symmetry::general ? 1 : 2));
  }

  void read(std::string_view line) {
    if (header_.array) {
      read_array_entry(line);
    } else {
      read_coordinate_entry(line);
    }
    check_end(line);
  }

  Entries finish() { return std::move(entries_); }

 private:
  // An array with a symmetry holds its lower triangle only.
  i64 first_row(i64 col) const {
    if (header_.symmetry == Symmetry::general) return 0;
    return header_.symmetry == Symmetry::skew ? col + 1 : col;
  }

  void read_array_entry(std::string_view& line) {
    const double value = take_value(line, header_.field);
    if (value != 0) add(row_, col_, value);
    if (++row_ == header_.shape.rows) row_ = first_row(++col_);
  }

  void read_coordinate_entry(std::string_view& line) {
    const i64 row = parse_whole(take_word(line, true), "the row");
    const i64 col = parse_whole(take_word(line, true), "the column");
    if (row < 1 || col < 1 || row > header_.shape.rows || col > header_.shape.cols) {
      refuse("the entry ({}, {}) lies outside the shape {}; indices count from 1", row, col,
             to_string(header_.shape));
    }
    add(row - 1, col - 1, take_value(line, header_.field));
  }

  void add(i64 row, i64 col, double value) {
    entries_.add(row, col, value);
    if (header_.symmetry == Symmetry::general) return;
    const bool skew = header_.symmetry == Symmetry::skew;
    if (row == col) {
      if (skew && value != 0) refuse("the diagonal of a skew-symmetric matrix must be zero");
      return;
    }
    (row > col ? below_ : above_) = true;
    // Mirroring would double what is given twice. The pattern is the same either way.
    if (below_ && above_ && content_ == Content::values) {
      refuse("entries lie on both sides of the diagonal; keep one triangle, or write 'general'");
    }
    entries_.add(col, row, skew ? -value : value);
  }

  Header header_;
  Content content_;
  Entries entries_;
  i64 row_;
  i64 col_ = 0;
  bool below_ = false;
  bool above_ = false;
};

}  // namespace

bool is_matrix_market(Lines lines) { return find_banner(lines).has_value(); }

Entries parse_matrix_market(Lines lines, Content content) {
  const Header header = read_header(lines);
  check_real(header.field == Field::complex, content);
  check_line_count(lines.restarted());
  Body body(header, content);
  for (i64 left = header.lines; left > 0; --left) {
    const std::string_view line = next_data(lines).value_or("");
    lines.naming_line([&] { body.read(line); });
  }
  Entries entries = body.finish();
  if (header.lines > 0 && lines.ends_in_word()) {
    entries.traits().notes.push_back(fmt::format(
        "line {} has no line end, so the file may be cut short in its last entry", lines.number()));
  }
  return entries;
}

std::string format_matrix_market(const Matrix& matrix) {
  const bool real = NumpyType(matrix).descr()[1] == 'f';
  const bool pattern = !real && std::ranges::all_of(matrix.values, [](double v) { return v == 1; });
  std::string text = fmt::format("%%MatrixMarket matrix coordinate {} general\n{} {} {}\n",
                                 real      ? "real"
                                 : pattern ? "pattern"
                                           : "integer",
                                 matrix.shape.rows, matrix.shape.cols, matrix.columns.size());
  const auto out = std::back_inserter(text);
  for (i64 row = 0; row < matrix.shape.rows; ++row) {
    for (i64 entry = matrix.row_start[row]; entry < matrix.row_start[row + 1]; ++entry) {
      fmt::format_to(out, "{} {}", row + 1, matrix.columns[entry] + 1);
      if (real) {
        fmt::format_to(out, " {}", matrix.value(entry));
      } else if (!pattern) {
        fmt::format_to(out, " {}", static_cast<i64>(matrix.value(entry)));
      }
      text += '\n';
    }
  }
  return text;
}

}  // namespace maskforge
