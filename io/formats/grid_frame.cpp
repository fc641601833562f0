#include "io/formats/grid_frame.h"

#include <algorithm>
#include <cmath>

#include "base/fields.h"
#include "io/formats/grid_line.h"
#include "problem/mask/matrix.h"

namespace maskforge {
namespace {

// What a line is made of.
struct Sketch {
  i64 number = 0;
  char separator = ' ';
  bool ends_open = false;  // with a comma or semicolon
  i64 width = 0;
  i64 numbers = 0;  // fields that are numbers
  bool numbers_columns = false;
  std::string first_field;
  std::string last_field;
  std::string word;  // a field that is no number: the first field only if no other is

  bool plain() const { return numbers == width; }
  bool mostly_numbers() const { return 2 * numbers > width; }
  bool labelled() const {
    return width > 1 && numbers == width - 1 && !word.empty() && word == first_field;
  }
};

bool counts_from(i64 next, std::span<const std::string_view> fields) {
  return std::ranges::all_of(fields, [&](auto field) { return field == std::to_string(next++); });
}

// Whether a line is the column numbers of a table with row labels, as pandas and R write them.
bool numbers_columns(std::string_view line, std::span<const std::string_view> fields) {
  const auto rest = fields.subspan(1);
  if (fields[0].empty()) return rest.size() > 1 && (counts_from(0, rest) || counts_from(1, rest));
  if (!is_grid_value(fields[0])) return rest.size() > 2 && counts_from(0, rest);
  // Between spaces, the corner cannot be seen. `0 1` is as likely a row, unless it is indented.
  return (fields.size() > 2 || line.starts_with("   ")) && counts_from(0, fields);
}

std::vector<Sketch> sketch_first_lines(Lines& lines, GridFrame& frame) {
  constexpr std::size_t kMaxLines = 32;
  std::vector<Sketch> sketches;
  std::vector<std::string_view> fields;
  while (const std::optional<std::string_view> line = lines.next()) {
    const std::string_view text = line->substr(0, line->find_last_not_of(",;") + 1);
    frame.values_only |= is_word(trimmed(text), kValuesOnly);
    const char separator = lines.naming_line([&] { return split_grid_line(*line, fields); });
    if (fields.empty()) continue;
    Sketch sketch{lines.number(), separator, text != *line, std::ssize(fields)};
    sketch.numbers =
        lines.naming_line([&] { return std::ranges::count_if(fields, is_grid_value); });
    sketch.numbers_columns = separator != kNoSeparator && numbers_columns(*line, fields);
    sketch.first_field = fields[0];
    sketch.last_field = fields.back();
    const auto word = std::find_if_not(fields.begin() + 1, fields.end(), is_grid_value);
    if (!sketch.plain()) sketch.word = word == fields.end() ? fields[0] : *word;
    Sketch* const above = sketches.empty() ? nullptr : &sketches.back();
    if (above && above->plain() && above->numbers_columns && sketch.width == above->width + 1) {
      ++above->width;  // by its corner
    }
    sketches.push_back(sketch);
    if (sketches.size() == kMaxLines) break;
  }
  return sketches;
}

void check_title(const Sketch& line, const Sketch& row) {
  const std::string& first = line.first_field;
  const i64 bits = std::ranges::count(first, '0') + std::ranges::count(first, '1');
  const bool like_bits = line.width == 1 && 2 * bits >= std::ssize(first);
  const bool like_a_row =
      line.width == row.width ? line.numbers > 0 : is_grid_value(first) && line.mostly_numbers();
  if (!like_a_row && !like_bits) return;
  refuse(
      "line {}: {}, so this may be column numbers, a title or a damaged row; mend the entry, start "
      "a title with #, or save the file without header and labels",
      line.number,
      line.word.empty() ? "an entry is empty"
                        : shown_field(line.word) + " is not 0 or 1 or another number");
}

void read_heading(std::span<const Sketch> heading, std::span<const Sketch> rows, GridFrame& frame) {
  const Sketch& row = rows.front();
  // Three labels or more are never all 0 or 1.
  const bool no_labels = rows.size() > 2 && std::ranges::all_of(rows, [](const Sketch& line) {
                           return line.first_field == "0" || line.first_field == "1";
                         });
  bool below_header = false;
  for (const Sketch& line : heading) {
    if (!line.numbers_columns || no_labels || below_header) check_title(line, row);
    below_header = line.width == row.width && line.separator == row.separator;
    frame.notes.push_back(fmt::format("line {} is taken for a title or header", line.number));
  }
  const Sketch& header = heading.back();
  const bool alike = header.separator == row.separator;
  if (alike && header.width > row.width && (row.ends_open || row.separator == '\t')) {
    refuse("line {}: entry {} is empty, but line {} names a column there; write 0", row.number,
           row.width + 1, header.number);
  }
  frame.headed = header.width == row.width;
  frame.cornerless = alike && header.width > 1 && header.width == row.width - 1;
  if ((frame.headed || frame.cornerless) && !frame.values_only && header.width > 1)
    refuse_total("column", header.last_field);
  frame.labelled |= frame.headed && (header.first_field.empty() || header.numbers_columns);
}

// 0, 1, 2... or 1, 2, 3...
bool counts_up(const std::vector<double>& values) {
  const auto skips = [](double value, double next) { return next != value + 1; };
  return !is_weight(values.front()) && std::ranges::adjacent_find(values, skips) == values.end();
}

}  // namespace

void refuse_total(std::string_view what, std::string_view name) {
  for (const char* const word : {"total", "totals", "grand total", "sum", "all"}) {
    if (!is_word(name, word)) continue;
    refuse("the {} {} may add up the others; remove it, or start the file with the line '{}'", what,
           excerpt(name), kValuesOnly);
  }
}

GridFrame find_grid_frame(Lines lines) {
  GridFrame frame;
  const std::vector<Sketch> sketches = sketch_first_lines(lines, frame);
  auto row = std::ranges::find_if(sketches, &Sketch::plain);
  if (row == sketches.end() && sketches.size() > 1) {
    row = std::ranges::find_if(sketches, [&](const Sketch& line) {
      return line.labelled() && !line.numbers_columns && line.width == sketches.back().width;
    });
  }
  if (row == sketches.end()) {
    // No line is a row, so the reader is sent to the one that comes nearest, and finds its fault.
    row = std::ranges::find_if(sketches, &Sketch::mostly_numbers);
    return {.first_line = row == sketches.end() ? 1 : row->number};
  }
  frame.first_line = row->number;
  frame.labelled = !row->plain();
  if (row != sketches.begin()) read_heading({sketches.begin(), row}, {row, sketches.end()}, frame);
  if (row->ends_open && !frame.headed) {
    frame.notes.push_back(fmt::format(
        "line {} ends with a separator, and is taken to have no entry after it", row->number));
  }
  if (frame.labelled) frame.notes.emplace_back("the first column is taken for row labels");
  return frame;
}

void GridEdges::see(i64 row, i64 col, std::string_view field, double value) {
  const auto add_to = [&](Edge& edge) {
    edge.values.push_back(value);
    edge.in_digits &= std::ranges::all_of(field, is_digit);
  };
  if (row == 0) add_to(top_);
  if (col == 0) add_to(left_);
  counts_throughout_ &= (row == 0 && col == 0) || value == last_ + 1;
  last_ = value;
  if (row == 0 || col == 0) return;
  Interior kind = is_truth(field) ? Interior::truths : Interior::bits;
  if (is_weight(value)) {
    const bool integer = field.find_first_of(".,eE") == std::string_view::npos;
    kind = integer ? Interior::integers : Interior::decimals;
  }
  interior_ = std::max(interior_, kind);
}

GridEdges::Verdict GridEdges::judge(const Edge& edge, bool named) const {
  constexpr std::size_t kLongRun = 8;  // which weights do not count up to by chance
  const std::vector<double>& values = edge.values;
  if (values.size() < 2 || interior_ == Interior::none) return Verdict::values;
  const bool beside_mask = interior_ <= Interior::bits;
  // 0, 1 is how two columns are numbered, and also a row of any mask.
  if (edge.in_digits && counts_up(values) && (values.size() > 2 || interior_ == Interior::truths)) {
    if (counts_throughout_) return Verdict::noted_values;
    const bool apart =
        beside_mask || (interior_ == Interior::decimals && values.size() >= kLongRun);
    return apart && !named ? Verdict::names : Verdict::ambiguous;
  }
  const i64 weights = std::ranges::count_if(values, is_weight);
  if (weights == 0) return counts_up(values) ? Verdict::noted_values : Verdict::values;
  if (edge.in_digits && interior_ == Interior::truths) return Verdict::ambiguous;
  const bool sorted = std::ranges::is_sorted(values) &&
                      std::ranges::all_of(values, [](double v) { return v == std::floor(v); });
  // Names are of another kind than what they name, and unlike sparse weights are seldom 0.
  const bool like_names = edge.in_digits && interior_ != Interior::integers &&
                          (sorted || std::ranges::count(values, 0) <= 1);
  if (like_names && values.size() > 2 && weights > 1) return Verdict::ambiguous;
  return like_names || sorted || (beside_mask && weights > 1) ? Verdict::noted_values
                                                              : Verdict::values;
}

bool GridEdges::widen(GridFrame& frame, i64 first_line) const {
  if (frame.values_only || left_.values.empty()) return false;
  Verdict top = judge(top_, frame.headed);
  Verdict left = judge(left_, frame.labelled);
  // Where both edges claim the corner, two values are left of a short one, which tell too little.
  const bool both = top == Verdict::names && left == Verdict::names;
  if (both && std::min(top_.values.size(), left_.values.size()) == 3)
    top = left = Verdict::ambiguous;
  if (top == Verdict::names) {
    frame.first_line = first_line + 1;
    frame.headed = true;
    frame.notes.push_back(fmt::format("line {} is taken for column numbers", first_line));
    return true;
  }
  if (left == Verdict::names) {
    frame.labelled = true;
    frame.notes.emplace_back("the first column is taken for row numbers");
    return true;
  }
  // One or two labels are too few to be known by their values.
  if (frame.cornerless && !frame.labelled && left_.in_digits && counts_up(left_.values)) {
    left = Verdict::ambiguous;
  }
  const auto report = [&](Verdict verdict, const char* edge, const char* names) {
    if (verdict == Verdict::ambiguous) {
      refuse(
          "line {}: the first {} is unlike the others, so it may be {} or values; remove it, or "
          "start the file with the line '{}'",
          first_line, edge, names, kValuesOnly);
    }
    if (verdict == Verdict::values) return;
    frame.notes.push_back(
        fmt::format("line {}: the first {} is taken for values, though it could be {}", first_line,
                    edge, names));
  };
  report(top, "row", "a header");
  report(left, "column", "labels");
  return false;
}

}  // namespace maskforge
