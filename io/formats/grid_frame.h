// What surrounds the entries of a text grid: titles, a header row and row labels.
#pragma once

#include "io/formats/lines.h"

namespace maskforge {

// A comment above the rows which says that their numbers are all entries.
constexpr std::string_view kValuesOnly = "# values only";

struct GridFrame {
  i64 first_line = 1;        // of entries
  bool values_only = false;  // it has kValuesOnly
  bool labelled = false;     // each row starts with a field that is no entry
  std::vector<std::string> notes;
};

// Judges by the grid's top left corner. The entries start at the first line that may be a row,
// damaged or not. Refuses numbers that are as likely a header or labels as entries.
GridFrame find_grid_frame(Lines lines);

// Refuses a row or column with a name that spreadsheets and pandas give to sums of the others.
void refuse_total(std::string_view what, std::string_view name);

}  // namespace maskforge
