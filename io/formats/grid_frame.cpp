#include "io/formats/grid_frame.h"

#include <algorithm>

#include "base/fields.h"
#include "base/limits.h"
#include "io/formats/grid_line.h"

namespace maskforge {
namespace {

constexpr std::size_t kLongestFrame = 32;

// What a line is made of.
struct Sketch {
  i64 number = 0;
  i64 width = 0;
  i64 margin = 0;   // empty fields that were dropped from its start
  i64 numbers = 0;  // fields that are numbers
  bool starts_empty = false;
  bool starts_with_number = false;
  bool counts_up = false;         // the fields after the first are 0, 1, 2... or 1, 2, 3...
  bool counts_from_zero = false;  // they are the former
  bool numbers_columns = false;   // all fields are 0, 1, 2...
  bool ends_in_names = false;  // after words or empty fields, only whole numbers that rise past 1
  bool mostly_bits = false;
  bool tabbed = false;
  bool punctuated = false;  // it has commas or semicolons
  bool ends_open = false;   // it ends with one
  std::string first_word;   // the first field that is no number

  bool plain() const { return numbers == width; }
  bool mostly_numbers() const { return 2 * numbers > width; }
  bool labelled() const {
    return width > 1 && numbers == width - 1 && !starts_with_number && !starts_empty;
  }
};

bool ends_in_names(std::span<const std::string_view> fields, i64 numbers) {
  double last = -1;
  for (const std::string_view field : fields.last(numbers)) {
    const std::optional<double> value = grid_value(field);
    if (!value || *value <= last || !std::ranges::all_of(field, is_digit)) return false;
    last = *value;
  }
  return numbers > 1 && numbers < std::ssize(fields) && last > 1;
}

Sketch sketch_of(const std::vector<std::string_view>& fields, i64 number) {
  Sketch sketch{.number = number, .width = std::ssize(fields), .starts_empty = fields[0].empty()};
  if (fields.size() == 1 && is_bits(fields[0])) {
    sketch.width = sketch.numbers = std::ssize(fields[0]);
    sketch.starts_with_number = true;
    return sketch;
  }
  const i64 base = fields.size() > 1 && fields[1] == "1" ? 0 : -1;
  sketch.counts_up = fields.size() > 2;
  for (i64 i = 0; i < sketch.width; ++i) {
    const std::optional<double> value = grid_value(fields[i]);
    if (!value && sketch.numbers == i) sketch.first_word = fields[i].substr(0, 64);
    sketch.numbers += value ? 1 : 0;
    if (i == 0) sketch.starts_with_number = value.has_value();
    if (i > 0 && value != static_cast<double>(base + i)) sketch.counts_up = false;
  }
  sketch.counts_from_zero = sketch.counts_up && base != 0;
  sketch.numbers_columns = sketch.counts_up && fields[0] == "0" && base == 0;
  sketch.ends_in_names = ends_in_names(fields, sketch.numbers);
  const auto is_bit = [](char letter) { return letter == '0' || letter == '1'; };
  sketch.mostly_bits =
      fields.size() == 1 && 2 * std::ranges::count_if(fields[0], is_bit) >= std::ssize(fields[0]);
  return sketch;
}

std::optional<Sketch> next_sketch(Lines& lines, i64 margin) {
  std::vector<std::string_view> fields;
  while (const std::optional<std::string_view> line = lines.next()) {
    lines.naming_line([&] { split_grid_line(*line, fields); });
    if (fields.empty()) continue;
    const i64 dropped = drop_margin(fields, margin);
    Sketch sketch = lines.naming_line([&] { return sketch_of(fields, lines.number()); });
    sketch.margin = dropped;
    // `0 1` is as likely a row, unless it is set in, as pandas sets it.
    sketch.numbers_columns |= line->starts_with("   ") && fields.size() <= 2 && fields[0] == "0" &&
                              (fields.size() == 1 || fields[1] == "1");
    sketch.tabbed = line->find('\t') != std::string_view::npos;
    sketch.punctuated = line->find_first_of(",;") != std::string_view::npos;
    sketch.ends_open = line->ends_with(',') || line->ends_with(';');
    return sketch;
  }
  return std::nullopt;
}

// The empty fields that the first lines of numbers all start with: an indent of tabs, or the
// columns to the left of a spreadsheet's table.
i64 find_margin(Lines lines) {
  std::optional<i64> margin;
  for (std::size_t seen = 0; seen < 2 * kLongestFrame && margin != 0; ++seen) {
    const std::optional<Sketch> line = next_sketch(lines, kMaxDimension);
    if (!line) break;
    if (!line->plain() && !line->labelled()) continue;
    // "Layer 3" is no row.
    if (line->plain() || line->width > 2)
      margin = std::min(line->margin, margin.value_or(kMaxDimension));
  }
  return margin.value_or(0);
}

bool has_bare_mark(Lines lines, i64 first_line) {
  while (const std::optional<std::string_view> line = lines.next()) {
    if (lines.number() >= first_line) break;
    const std::string_view text = trimmed(*line);
    if (is_word(text.substr(0, text.find_last_not_of(",;") + 1), kBareGridMark)) return true;
  }
  return false;
}

// Up to the first line of numbers alone.
std::vector<Sketch> first_lines(Lines lines, i64 margin) {
  std::vector<Sketch> sketches;
  while (sketches.size() < kLongestFrame && (sketches.empty() || !sketches.back().plain())) {
    std::optional<Sketch> line = next_sketch(lines, margin);
    if (!line) break;
    sketches.push_back(*line);
    if (!line->numbers_columns) continue;
    // Between spaces, the empty corner above the row labels cannot be seen.
    line = next_sketch(lines, margin);
    if (!line || line->width != sketches.back().width + 1) break;
    sketches.back().width = line->width;
    sketches.back().starts_empty = sketches.back().counts_up = true;
    sketches.push_back(*line);
  }
  return sketches;
}

// Column numbers above row labels, as pandas writes them: the corner is empty, or names the labels.
bool is_numbered_header(const Sketch& line) {
  if (line.starts_empty) return line.counts_up;
  return line.labelled() && line.counts_from_zero && line.width > 3;
}

void check_title(const Sketch& line, const Sketch& row) {
  if (is_numbered_header(line)) return;
  const bool like_a_row =
      line.width == row.width ? line.numbers > 0 : line.starts_with_number && line.mostly_numbers();
  if (!like_a_row && !line.mostly_bits) return;
  if (line.ends_in_names) {
    refuse(
        "line {}: this may be column numbers above row labels, or a row whose first entry is no "
        "number; save the file without header and labels, or mend the entry",
        line.number);
  }
  if (line.first_word.empty()) refuse_empty_entry(line.number);
  refuse("line {}: {} is not 0 or 1 or another number; if the line is a title, start it with #",
         line.number, shown_field(line.first_word));
}

// Empty fields at either end of a row are missing entries if the header has names for them.
void check_named_columns(const Sketch& header, const Sketch& row) {
  const bool last = header.punctuated && header.width > row.width && row.ends_open;
  const bool first = (header.punctuated || header.tabbed) && header.margin < row.margin &&
                     header.margin + header.width == row.margin + row.width;
  if (!first && !last) return;
  refuse("line {}: entry {} is empty, but line {} names a column there; write 0", row.number,
         row.margin + (first ? 0 : row.width + 1), header.number);
}

}  // namespace

void refuse_empty_entry(i64 line) { refuse("line {}: an entry is empty; write 0", line); }

GridFrame find_grid_frame(const Lines& lines) {
  const i64 margin = find_margin(lines.restarted());
  const std::vector<Sketch> sketches = first_lines(lines.restarted(), margin);
  if (sketches.empty()) return {};
  // The rows start at the line of numbers, or else with the run of labelled lines at the end.
  auto row = sketches.end() - 1;
  if (!row->plain()) {
    row = std::ranges::find_if(sketches, [&](const Sketch& line) {
      return line.labelled() && line.width == sketches.back().width;
    });
    if (row == sketches.end() || sketches.size() == 1) {
      // No line is a row, so the reader is sent to the one that comes nearest, and finds its fault.
      row = std::ranges::find_if(sketches, &Sketch::mostly_numbers);
      return {.first_line = row == sketches.end() ? 1 : row->number, .margin = margin};
    }
  }
  GridFrame frame{.first_line = row->number,
                  .margin = margin,
                  .bare = has_bare_mark(lines.restarted(), row->number),
                  .labelled = !row->plain()};
  for (auto line = sketches.begin(); line != row; ++line) {
    check_title(*line, *row);
    frame.notes.push_back(fmt::format("line {} is taken for a title or header", line->number));
  }
  if (row != sketches.begin()) {
    const Sketch& header = *(row - 1);
    check_named_columns(header, *row);
    frame.headed = header.width == row->width;
    frame.labelled |= frame.headed && (header.starts_empty || is_numbered_header(header));
    if (frame.labelled && is_numbered_header(header) && header.width <= 3) {
      // Below a header of its width, `,0,1` is a damaged row.
      if (row - 1 != sketches.begin() && (row - 2)->width == header.width)
        refuse_empty_entry(header.number);
      frame.doubtful_header = header.number;
    }
  }
  if (row->ends_open && !frame.headed) {
    frame.notes.push_back(fmt::format(
        "line {} ends with a separator, and is taken to have no entry after it", row->number));
  }
  if (margin > 0)
    frame.notes.emplace_back("the empty fields that start each row are taken for an indent");
  if (frame.labelled) frame.notes.emplace_back("the first column is taken for row labels");
  return frame;
}

}  // namespace maskforge
