// Whether a grid's first row and column hold values, or numbers that name the other ones.
#pragma once

#include "base/basics.h"
#include "maskforge/mask.h"

namespace maskforge {

class GridEdges {
 public:
  enum class Verdict {
    values,
    likely_values,  // but they look like names
    doubtful,
    likely_names,  // 0, 1, 2... or 1, 2, 3..., beside entries of another kind
  };

  // `headed` and `labelled` say that the grid has such names already. More of them are less likely,
  // so that edge is never `likely_names`.
  GridEdges(bool headed, bool labelled) : headed_(headed), labelled_(labelled) {}

  // Takes the entries in reading order.
  void see(i64 row, i64 col, double value);

  // Of the first row for Axis::rows, else of the first column.
  Verdict judge(Axis axis, Shape shape) const;

 private:
  struct Edge {
    i64 length = 0;
    i64 zeros = 0;
    i64 weights = 0;
    bool fractions = false;
    bool counts = true;
    bool rises = true;
    bool falls = true;
    bool never_falls = true;
    double last = 0;
    // Of the entries that it would name.
    bool beside_wholes = false;  // other than 0 and 1
    bool beside_fractions = false;

    void see(double value);
    void see_beside(double value);
    Verdict judge() const;
  };

  bool headed_;
  bool labelled_;
  Edge top_;
  Edge left_;
  Edge all_;
};

}  // namespace maskforge
