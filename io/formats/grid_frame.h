// What surrounds the entries of a text grid: titles, a header row and row labels.
#pragma once

#include "io/formats/lines.h"

namespace maskforge {

// A comment above the rows which says that their numbers are all entries.
constexpr std::string_view kBareGridMark = "# values only";

struct GridFrame {
  i64 first_line = 1;       // of entries
  i64 margin = 0;           // empty fields at the start of each row
  bool bare = false;        // it has kBareGridMark
  bool labelled = false;    // each row starts with a field that is no entry
  bool headed = false;      // the line above the entries names the columns
  i64 doubtful_header = 0;  // the line, if it is `,0,1` and so could be a row that lacks an entry
  std::vector<std::string> notes;
};

[[noreturn]] void refuse_empty_entry(i64 line);

// Judges by the first lines. Refuses one that could be a title or a damaged row.
GridFrame find_grid_frame(const Lines& lines);

}  // namespace maskforge
