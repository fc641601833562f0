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
  bool headed = false;       // the line above the entries names the columns
  bool cornerless = false;   // that line lacks one field, as R and pandas print it over labels
  std::vector<std::string> notes;
};

// Refuses a row or column with a name that spreadsheets and pandas give to sums of the others.
void refuse_total(std::string_view what, std::string_view name);

// Judges by the words in the first lines. Refuses one that could be a title or a damaged row.
GridFrame find_grid_frame(Lines lines);

// The numbers in a grid's first row and column, which may name the columns and rows.
class GridEdges {
 public:
  // Takes the entries in reading order.
  void see(i64 row, i64 col, std::string_view field, double value);

  // Adds an edge that numbers the others to the frame, and returns whether there was one. Refuses
  // an edge that is as likely names as values, and notes one that is only a little like names.
  bool widen(GridFrame& frame, i64 first_line) const;

 private:
  enum class Verdict { values, noted_values, ambiguous, names };
  // Of the entries outside both edges; the last that any of them is.
  enum class Interior { none, truths, bits, decimals, integers };
  struct Edge {
    std::vector<double> values;
    bool in_digits = true;  // with no sign, point or exponent, as programs write names
  };

  Verdict judge(const Edge& edge, bool named) const;

  Edge top_;
  Edge left_;
  Interior interior_ = Interior::none;
  bool counts_throughout_ = true;  // as in 1 2 3 above 4 5 6
  double last_ = 0;
};

}  // namespace maskforge
