// What surrounds the entries of a text grid: titles, a header row and row labels.
#pragma once

#include "problem/formats/lines.h"

namespace maskforge {

struct GridFrame {
  i64 first_line = 1;     // of entries
  bool labelled = false;  // each row starts with a field that is no entry
  bool headed = false;    // the line above the entries names the columns
  std::vector<std::string> notes;
};

// Judges by the first lines. Refuses one that could be a title or a damaged row.
GridFrame find_grid_frame(Lines lines);

}  // namespace maskforge
