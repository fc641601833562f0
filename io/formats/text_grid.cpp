#include "io/formats/text_grid.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>

#include "base/fields.h"
#include "base/limits.h"
#include "io/formats/grid_edges.h"
#include "io/formats/grid_frame.h"
#include "io/formats/grid_line.h"
#include "io/formats/value_check.h"

namespace maskforge {
namespace {

using Verdict = GridEdges::Verdict;

// Zeros too, in reading order.
template <class Visit>
void visit_elements(const Matrix& matrix, Visit visit) {
  for (i64 row = 0; row < matrix.shape.rows; ++row) {
    i64 entry = matrix.row_start[row];
    for (i64 col = 0; col < matrix.shape.cols; ++col) {
      const bool stored = entry < matrix.row_start[row + 1] && matrix.columns[entry] == col;
      visit(row, col, stored ? matrix.value(entry++) : 0);
    }
  }
}

// What only the whole grid can tell about a field.
struct Doubt {
  i64 line = 0;  // of the first field that raised it
  std::string field;
  bool settled = false;

  void raise(i64 number, std::string_view text) {
    if (line != 0) return;
    line = number;
    field = excerpt(text);
  }
  bool open() const { return line != 0 && !settled; }
};

// As in 1,234.
bool may_group_thousands(std::string_view field) {
  if (field.starts_with('-')) field.remove_prefix(1);
  const std::size_t comma = field.find(',');
  return comma >= 1 && comma <= 3 && field.size() == comma + 4 && field[0] != '0';
}

class GridReader {
 public:
  GridReader(const GridFrame& frame, Content content)
      : frame_(frame), content_(content), edges_(frame.headed, frame.labelled) {}

  void read(Lines& lines) {
    std::vector<std::string_view> fields;
    while (const std::optional<std::string_view> line = lines.next()) {
      if (lines.number() < frame_.first_line) continue;
      lines.naming_line([&] { split_grid_line(*line, fields); });
      drop_margin(fields, frame_.margin);
      if (fields.empty() && matrix_.shape.rows > 0) see_empty_line(*line, lines.number());
      if (!fields.empty()) lines.naming_line([&] { read_row(fields, lines.number()); });
    }
    if (matrix_.shape.rows == 0) refuse("the file has no rows");
  }

  // The frame with a first row or column that numbers the others, if there is one.
  std::optional<GridFrame> wider_frame() const {
    const bool header = is_numbering(Axis::rows);
    if (!header && !is_numbering(Axis::cols)) return std::nullopt;
    GridFrame frame = frame_;
    if (header) {
      frame.first_line = first_line_ + 1;
      frame.headed = true;
      frame.notes.push_back(fmt::format("line {} is taken for column numbers", first_line_));
    } else {
      frame.labelled = true;
      frame.notes.emplace_back("the first column is taken for row numbers");
    }
    return frame;
  }

  Matrix finish() {
    // Three labels or more cannot all be 0 or 1.
    if (frame_.doubtful_header != 0 && labels_are_bits_ && matrix_.shape.rows > 2) {
      refuse_empty_entry(frame_.doubtful_header);
    }
    if (run_of_bits_.open() && !frame_.bare) {
      refuse(
          "line {}: {} is not 0 or 1; separate all entries or none, or if it is one number, start "
          "the file with the line '{}'",
          run_of_bits_.line, run_of_bits_.field, kBareGridMark);
    }
    if (comma_.open() && content_ == Content::values) {
      refuse("line {}: the comma in {} may mark decimals or thousands; write a decimal point",
             comma_.line, comma_.field);
    }
    if (fractions_ && matrix_.traits.weighted) matrix_.traits.dtype = DType::f64;
    matrix_.traits.notes = frame_.notes;
    values_.finish(matrix_.shape, std::ssize(matrix_.columns), matrix_.traits.notes);
    check_edge(Axis::rows);
    check_edge(Axis::cols);
    if (hollow_line_ != 0) {
      matrix_.traits.notes.push_back(
          fmt::format("line {} has only separators, and is taken for a blank line", hollow_line_));
    }
    return std::move(matrix_);
  }

 private:
  Verdict verdict(Axis axis) const {
    if (frame_.bare) return Verdict::values;
    const Verdict by_value = edges_.judge(axis, matrix_.shape);
    // Programs write the numbers of rows and columns without a sign, point or exponent.
    return in_digits(axis) ? by_value : std::min(by_value, Verdict::likely_values);
  }

  bool in_digits(Axis axis) const { return axis == Axis::rows ? top_in_digits_ : left_in_digits_; }

  bool is_numbering(Axis axis) const {
    if (!in_digits(axis) || (axis == Axis::rows ? frame_.headed : frame_.labelled)) return false;
    return verdict(axis) == Verdict::likely_names ||
           (verdict(axis) == Verdict::likely_values && inner_truths_ && !inner_numbers_);
  }

  void check_edge(Axis axis) {
    if (verdict(axis) == Verdict::values) return;
    const char* const edge = axis == Axis::rows ? "row" : "column";
    const char* const names = axis == Axis::rows ? "a header" : "labels";
    if (verdict(axis) != Verdict::likely_values) {
      refuse(
          "line {}: the first {} is unlike the others, so it may be {} or values; remove it, or "
          "start the file with the line '{}'",
          first_line_, edge, names, kBareGridMark);
    }
    matrix_.traits.notes.push_back(
        fmt::format("line {}: the first {} is taken for values, though it could be {}", first_line_,
                    edge, names));
  }

  void see_empty_line(std::string_view line, i64 number) {
    if (trimmed(line) == "[") {
      refuse("line {}: a row is spread over several lines; write each row on one", number);
    }
    const bool hollow = line.find_first_not_of(" \t,;") == std::string_view::npos &&
                        line.find_first_of("\t,;") != std::string_view::npos;
    if (hollow && hollow_line_ == 0) hollow_line_ = number;
  }

  void read_row(std::span<const std::string_view> fields, i64 line) {
    if (matrix_.shape.rows == 0) first_line_ = line;
    if (frame_.doubtful_header != 0) labels_are_bits_ &= fields[0] == "0" || fields[0] == "1";
    if (frame_.labelled) fields = fields.subspan(1);
    const bool unseparated = fields.size() == 1 && is_bits(fields[0]);
    const i64 width = unseparated ? std::ssize(fields[0]) : std::ssize(fields);
    for (i64 col = 0; col < width; ++col) {
      const double value = unseparated ? fields[0][col] - '0' : read_field(fields[col], line, col);
      // Names are never run together.
      if (!unseparated) see_entry(fields[col], col, value);
      if (value == 0) continue;
      values_.see(matrix_.shape.rows, col, value);
      matrix_.columns.push_back(static_cast<i32>(col));
      if (content_ == Content::values) matrix_.values.push_back(value);
    }
    if (matrix_.shape.rows > 0 && width != matrix_.shape.cols) {
      refuse("it has {} entries, but the rows above have {}", width, matrix_.shape.cols);
    }
    matrix_.shape = {matrix_.shape.rows + 1, width};
    check_extent("shape", matrix_.shape);
    check_entries(std::ssize(matrix_.columns));
    matrix_.row_start.push_back(std::ssize(matrix_.columns));
  }

  void see_entry(std::string_view field, i64 col, double value) {
    const i64 row = matrix_.shape.rows;
    if (row == 0) top_in_digits_ &= std::ranges::all_of(field, is_digit);
    if (col == 0) left_in_digits_ &= std::ranges::all_of(field, is_digit);
    if ((row > 0 || frame_.headed) && (col > 0 || frame_.labelled)) {
      (is_truth(field) ? inner_truths_ : inner_numbers_) = true;
    }
    edges_.see(row, col, value);
  }

  double read_field(std::string_view field, i64 line, i64 col) {
    if (field == "0") return 0;
    if (field == "1") return 1;
    if (field.empty()) refuse("entry {} is empty; write 0", col + 1);
    const std::optional<double> value = grid_value(field);
    if (!value) refuse("{} is not 0 or 1 or another number", shown_field(field));
    // These stand for a missing value, or for a masked-out score.
    if (!std::isfinite(*value))
      refuse("{} is no finite number; write 0 for no entry", excerpt(field));
    if (is_bits(field) && field[0] == '0') {
      refuse("{} is not 0 or 1; separate all entries or none", excerpt(field));
    }
    if (is_bits(field)) {
      run_of_bits_.raise(line, field);
    } else {
      run_of_bits_.settled |= is_weight(*value);
    }
    if (may_group_thousands(field)) {
      comma_.raise(line, field);
    } else {
      comma_.settled |= field.find(',') != std::string_view::npos;
    }
    fractions_ |=
        *value != std::floor(*value) || field.find_first_of(".,") != std::string_view::npos;
    matrix_.traits.weighted |= is_weight(*value);
    return *value;
  }

  const GridFrame& frame_;
  Content content_;
  Matrix matrix_;
  i64 first_line_ = 0;
  GridEdges edges_;
  ValueCheck values_;
  bool top_in_digits_ = true;
  bool left_in_digits_ = true;
  i64 hollow_line_ = 0;  // the first that has separators and no entries
  Doubt run_of_bits_;    // 10 is ten only among other weights
  Doubt comma_;
  bool labels_are_bits_ = true;
  bool fractions_ = false;
  // Outside the first row and column.
  bool inner_truths_ = false;
  bool inner_numbers_ = false;
};

// Whether the first row or column, judged by its values alone, would not be read back as such.
bool has_misleading_edge(const Matrix& matrix) {
  GridEdges edges(false, false);
  visit_elements(matrix, [&](i64 row, i64 col, double value) { edges.see(row, col, value); });
  return std::max(edges.judge(Axis::rows, matrix.shape), edges.judge(Axis::cols, matrix.shape)) >
         Verdict::likely_values;
}

}  // namespace

Matrix parse_text_grid(Lines lines, Content content) {
  GridFrame frame = find_grid_frame(lines);
  while (true) {
    GridReader reader(frame, content);
    reader.read(lines);
    std::optional<GridFrame> wider = reader.wider_frame();
    if (!wider) return reader.finish();
    frame = std::move(*wider);
    lines = lines.restarted();
  }
}

std::string format_text_grid(const Matrix& matrix, char separator) {
  std::string text = has_misleading_edge(matrix) ? fmt::format("{}\n", kBareGridMark) : "";
  text.reserve(text.size() + 2 * matrix.shape.rows * matrix.shape.cols);
  visit_elements(matrix, [&](i64 /*row*/, i64 col, double value) {
    if (!std::isfinite(value)) refuse("a text grid cannot hold the value {}", value);
    if (!is_weight(value)) {
      text += value == 0 ? '0' : '1';
    } else {
      // With its point, a whole number cannot be taken for a run of bits.
      const std::string number = fmt::format("{}", value);
      text += number.find_first_of(".e") == std::string::npos ? number + ".0" : number;
    }
    text += col + 1 == matrix.shape.cols ? '\n' : separator;
  });
  return text;
}

}  // namespace maskforge
