#include "problem/formats/grid_frame.h"

#include <algorithm>

#include "problem/formats/fields.h"
#include "problem/formats/grid_line.h"

namespace maskforge {
namespace {

// What a line is made of.
struct Sketch {
  i64 number = 0;
  i64 width = 0;
  i64 numbers = 0;  // fields that are numbers
  bool starts_empty = false;
  bool starts_with_number = false;
  bool counts_up = false;        // the fields after the first are 0, 1, 2... or 1, 2, 3...
  bool numbers_columns = false;  // all fields are 0, 1, 2...
  bool mostly_bits = false;
  bool punctuated = false;  // it has commas or semicolons
  bool ends_open = false;   // it ends with one
  std::string first_word;   // the first field that is no number

  bool plain() const { return numbers == width; }
  bool labelled() const {
    return width > 1 && numbers == width - 1 && !starts_with_number && !starts_empty;
  }
};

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
  sketch.numbers_columns = sketch.counts_up && fields[0] == "0" && base == 0;
  const auto is_bit = [](char letter) { return letter == '0' || letter == '1'; };
  sketch.mostly_bits =
      fields.size() == 1 && 2 * std::ranges::count_if(fields[0], is_bit) >= std::ssize(fields[0]);
  return sketch;
}

std::optional<Sketch> next_sketch(Lines& lines) {
  std::vector<std::string_view> fields;
  while (const std::optional<std::string_view> line = lines.next()) {
    split_grid_line(*line, fields);
    if (fields.empty()) continue;
    Sketch sketch = lines.naming_line([&] { return sketch_of(fields, lines.number()); });
    sketch.punctuated = line->find_first_of(",;") != std::string_view::npos;
    sketch.ends_open = line->ends_with(',') || line->ends_with(';');
    return sketch;
  }
  return std::nullopt;
}

// Up to the first line of numbers alone.
std::vector<Sketch> first_lines(Lines& lines) {
  constexpr std::size_t kLongestFrame = 32;
  std::vector<Sketch> sketches;
  while (sketches.size() < kLongestFrame && (sketches.empty() || !sketches.back().plain())) {
    std::optional<Sketch> line = next_sketch(lines);
    if (!line) break;
    sketches.push_back(*line);
    if (!line->numbers_columns) continue;
    // Between spaces, the empty corner above the row labels cannot be seen.
    line = next_sketch(lines);
    if (!line || line->width != sketches.back().width + 1) break;
    sketches.back().width = line->width;
    sketches.back().starts_empty = true;
    sketches.push_back(*line);
  }
  return sketches;
}

// Column numbers above row labels, as pandas writes them.
bool is_numbered_header(const Sketch& line) { return line.starts_empty && line.counts_up; }

void check_title(const Sketch& line, const Sketch& row) {
  if (is_numbered_header(line)) return;
  const bool like_a_row = line.width == row.width
                              ? line.numbers > 0
                              : line.starts_with_number && 2 * line.numbers > line.width;
  if (!like_a_row && !line.mostly_bits) return;
  if (line.first_word.empty()) refuse("line {}: an entry is empty; write 0", line.number);
  refuse("line {}: {} is not 0 or 1 or another number; if the line is a title, start it with #",
         line.number, excerpt(line.first_word));
}

}  // namespace

GridFrame find_grid_frame(Lines lines) {
  const std::vector<Sketch> sketches = first_lines(lines);
  if (sketches.empty()) return {};
  // The rows start at the line of numbers, or else with the run of labelled lines at the end.
  auto row = sketches.end() - 1;
  if (!row->plain()) {
    row = std::ranges::find_if(sketches, [&](const Sketch& line) {
      return line.labelled() && line.width == sketches.back().width;
    });
    if (row == sketches.end() || sketches.size() == 1) return {};
  }
  GridFrame frame{.first_line = row->number, .labelled = !row->plain()};
  for (auto line = sketches.begin(); line != row; ++line) {
    check_title(*line, *row);
    frame.notes.push_back(fmt::format("line {} is taken for a title or header", line->number));
  }
  if (row != sketches.begin()) {
    const Sketch& header = *(row - 1);
    if (header.punctuated && header.width > row->width && row->ends_open) {
      refuse("line {}: entry {} is empty, but line {} names a column there; write 0", row->number,
             row->width + 1, header.number);
    }
    frame.headed = header.width == row->width;
    frame.labelled |= frame.headed && header.starts_empty;
  }
  if (frame.labelled) frame.notes.emplace_back("the first column is taken for row labels");
  return frame;
}

}  // namespace maskforge
