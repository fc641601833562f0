#include "io/formats/grid_frame.h"

#include <algorithm>
#include <cmath>

#include "base/fields.h"
#include "io/formats/grid_line.h"
#include "problem/mask/matrix.h"

namespace maskforge {
namespace {

// The corner is long enough to show labels that change only every few hundred rows.
constexpr std::size_t kCornerLines = 1024;
constexpr std::size_t kCornerFields = 128;
constexpr i64 kMaxTitleLines = 31;

struct Line {
  i64 number = 0;
  char separator = ' ';
  bool indented = false;
  bool ends_open = false;  // with a comma or semicolon
  i64 width = 0;
  std::string last_field;
  std::vector<std::string> fields;  // those in the corner
  i64 numbers = 0;                  // of those

  bool plain() const { return numbers == std::ssize(fields); }
};

using Rows = std::span<const Line>;
using Fields = std::vector<std::string_view>;

std::vector<Line> read_corner(Lines& lines, GridFrame& frame) {
  std::vector<Line> corner;
  std::vector<std::string_view> fields;
  while (const std::optional<std::string_view> text = lines.next()) {
    const std::string_view closed = text->substr(0, text->find_last_not_of(",;") + 1);
    frame.values_only |= is_word(trimmed(closed), kValuesOnly);
    const char separator = lines.naming_line([&] { return split_grid_line(*text, fields); });
    if (fields.empty()) continue;
    Line line{lines.number(),  separator,          text->starts_with("   "),
              closed != *text, std::ssize(fields), std::string(fields.back())};
    fields.resize(std::min(fields.size(), kCornerFields));
    line.fields = {fields.begin(), fields.end()};
    line.numbers = lines.naming_line([&] { return std::ranges::count_if(fields, is_grid_value); });
    corner.push_back(std::move(line));
    if (corner.size() == kCornerLines) break;
  }
  return corner;
}

// The fields of some columns, row by row.
Fields fields_of(Rows rows, std::size_t first_col, std::size_t cols = kCornerFields) {
  Fields fields;
  for (const Line& row : rows) {
    for (std::size_t col = first_col; col < std::min(first_col + cols, row.fields.size()); ++col)
      fields.push_back(row.fields[col]);
  }
  return fields;
}

double value_of(std::string_view field) { return grid_value(field).value_or(0); }
bool in_digits(std::string_view field) {
  return !field.empty() && std::ranges::all_of(field, is_digit);
}
bool is_whole(std::string_view field) { return value_of(field) == std::floor(value_of(field)); }
bool holds_weight(std::string_view field) { return is_weight(value_of(field)); }
bool holds_integer_weight(std::string_view field) {
  return field.find_first_of(".,eE") == std::string_view::npos && holds_weight(field);
}

// 0, 1, 2... or 1, 2, 3..., in plain digits.
bool counts_up(const Fields& edge) {
  i64 next = edge.front() == "0" ? 0 : 1;
  return std::ranges::all_of(edge, [&](auto field) { return field == std::to_string(next++); });
}

// Whether a row or column counts for longer than entries like those beside it would by chance.
bool is_numbering(const Fields& edge, const Fields& beside) {
  if (beside.empty() || !counts_up(edge) || std::ranges::any_of(beside, holds_integer_weight))
    return false;
  if (std::ranges::any_of(beside, holds_weight)) return edge.size() >= 8;
  return edge.size() >= (std::ranges::all_of(beside, is_truth) ? 2 : 3);
}

[[noreturn]] void refuse_edge(std::string_view what, const Line& row) {
  refuse(
      "line {}: the first {} is unlike the others, so it may be {} or values; remove it, or start "
      "the file with the line '{}'",
      row.number, what, what == "row" ? "a header" : "labels", kValuesOnly);
}

// Where the rows have `width` fields.
bool may_be_row(const Line& line, i64 width) {
  const std::string& first = line.fields[0];
  const i64 bits = std::ranges::count(first, '0') + std::ranges::count(first, '1');
  if (line.width == 1 && 2 * bits >= std::ssize(first)) return true;
  return 2 * line.numbers > std::ssize(line.fields) || (line.width == width && line.numbers > 0);
}

// Whether the first line is the column numbers of a table with labels, as pandas and R write them.
bool numbers_labelled_columns(Rows lines) {
  const Line& top = lines[0];
  const Fields labels = fields_of(lines.subspan(1), 0, 1);
  // Three labels or more are never all 0 or 1.
  if (labels.size() > 2 &&
      std::ranges::all_of(labels, [](auto label) { return label == "0" || label == "1"; }))
    return false;
  const Fields numbers = fields_of(lines.first(1), top.plain() ? 0 : 1);
  if (numbers.empty() || !counts_up(numbers)) return false;
  if (top.fields[0].empty()) return numbers.size() > 1;
  const bool from_zero = numbers[0] == "0";
  // Between spaces, an empty field cannot be seen. `0 1` is as likely a row, unless it is indented.
  if (top.plain())
    return from_zero && lines[1].width == top.width + 1 && (top.width > 2 || top.indented);
  return (from_zero && numbers.size() > 2) || is_numbering(numbers, fields_of(lines.subspan(1), 1));
}

// Whether the first line is a number for each column.
bool numbers_columns(Rows lines) {
  if (lines[0].width != lines[1].width) return false;
  if (!is_numbering(fields_of(lines.first(1), 0), fields_of(lines.subspan(1), 1))) return false;
  // Without that line, too little is left of a first column that counts too.
  if (lines.size() == 3 && counts_up(fields_of(lines, 0, 1))) refuse_edge("row", lines[0]);
  return true;
}

// Refuses what the line above the rows shows to be wrong with them.
void check_header(const Line& header, Rows rows, const GridFrame& frame) {
  const Line& row = rows[0];
  if (header.width > row.width && (row.ends_open || row.separator == '\t')) {
    refuse("line {}: entry {} is empty, but line {} names a column there; write 0", row.number,
           row.width + 1, header.number);
  }
  if (frame.values_only || header.width == 1) return;
  // R and pandas print no field above the labels, and one or two are too few to be known as such.
  const bool cornerless = header.width == row.width - 1;
  if (cornerless && !frame.labelled && counts_up(fields_of(rows, 0, 1))) refuse_edge("column", row);
  if (cornerless || header.width == row.width) refuse_total("column", header.last_field);
}

// The first row or column of entries may still be meant as a header or labels.
void check_edge(std::string_view what, const Fields& edge, Rows rows, GridFrame& frame) {
  const Fields inside = fields_of(rows.subspan(1), frame.labelled ? 2 : 1);
  if (inside.empty() || edge.empty()) return;
  const bool digits = std::ranges::all_of(edge, in_digits);
  const i64 weights = std::ranges::count_if(edge, holds_weight);
  const bool unlike =
      weights > 1 && std::ranges::none_of(inside, digits ? holds_integer_weight : holds_weight);
  // A grid that counts throughout, as 1 2 3 above 4 5 6, is a matrix.
  const bool like_names =
      edge.size() > 2 && (unlike || counts_up(edge)) && !counts_up(fields_of(rows, 0));
  if (digits && (like_names || std::ranges::all_of(inside, is_truth))) refuse_edge(what, rows[0]);
  const bool rises = weights > 0 && std::ranges::all_of(edge, is_whole) &&
                     std::ranges::is_sorted(edge, {}, value_of);
  if (unlike || rises || counts_up(edge)) {
    frame.notes.push_back(
        fmt::format("line {}: the first {} is taken for values, though it could be {}",
                    rows[0].number, what, what == "row" ? "a header" : "labels"));
  }
}

}  // namespace

GridFrame find_grid_frame(Lines lines) {
  GridFrame frame;
  const std::vector<Line> corner = read_corner(lines, frame);
  if (corner.empty()) return frame;
  const auto plain = std::ranges::find_if(corner, &Line::plain);
  const i64 width = plain == corner.end() ? corner.back().width : plain->width;
  auto row =
      std::ranges::find_if(corner, [&](const Line& line) { return may_be_row(line, width); });
  if (row == corner.end() || row - corner.begin() > kMaxTitleLines) return frame;

  const auto below_like_line = [&] {
    return row != corner.begin() && row[-1].separator == row->separator;
  };
  bool headed = below_like_line() && row[-1].width == row->width;
  frame.labelled = headed && row[-1].fields[0].empty() && !row->fields[0].empty();
  if (const Rows rest(row, corner.end()); !headed && rest.size() > 1) {
    frame.labelled = numbers_labelled_columns(rest);
    headed = frame.labelled || (!frame.values_only && numbers_columns(rest));
    if (headed) ++row;
  }
  const Rows rows(row, corner.end());
  const bool starts_with_word = !row->fields[0].empty() && !is_grid_value(row->fields[0]);
  frame.labelled |= starts_with_word && row->width > 1 && corner.size() > 1 &&
                    std::ranges::none_of(rows, &Line::plain);
  frame.labelled |= !frame.values_only && is_numbering(fields_of(rows, 0, 1), fields_of(rows, 1));
  frame.first_line = row->number;

  for (const Line& line : Rows(corner.begin(), row))
    frame.notes.push_back(fmt::format("line {} is taken for a title or header", line.number));
  if (row->ends_open && !headed) {
    frame.notes.push_back(fmt::format(
        "line {} ends with a separator, and is taken to have no entry after it", row->number));
  }
  if (frame.labelled) frame.notes.emplace_back("the first column is taken for row labels");
  if (below_like_line()) check_header(row[-1], rows, frame);
  if (frame.values_only || row->separator == kNoSeparator) return frame;
  const std::size_t first_col = frame.labelled ? 1 : 0;
  check_edge("row", fields_of(rows.first(1), first_col), rows, frame);
  check_edge("column", fields_of(rows, first_col, 1), rows, frame);
  return frame;
}

void refuse_total(std::string_view what, std::string_view name) {
  for (const char* const word : {"total", "totals", "grand total", "sum", "all"}) {
    if (!is_word(name, word)) continue;
    refuse("the {} {} may add up the others; remove it, or start the file with the line '{}'", what,
           excerpt(name), kValuesOnly);
  }
}

}  // namespace maskforge
