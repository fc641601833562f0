#include "io/formats/grid_edges.h"

#include <algorithm>
#include <cmath>

#include "problem/mask/matrix.h"

namespace maskforge {

void GridEdges::Edge::see(double value) {
  const bool first = length++ == 0;
  zeros += value == 0 ? 1 : 0;
  weights += is_weight(value) ? 1 : 0;
  fractions |= value != std::floor(value);
  counts &= first ? !is_weight(value) : value == last + 1;
  rises &= first || value > last;
  falls &= first || value < last;
  never_falls &= first || value >= last;
  last = value;
}

void GridEdges::Edge::see_beside(double value) {
  if (is_weight(value)) (value == std::floor(value) ? beside_wholes : beside_fractions) = true;
}

GridEdges::Verdict GridEdges::Edge::judge() const {
  // 0, 1 is how two columns are numbered, and also a row of any mask.
  if (weights == 0) return counts && length == 2 ? Verdict::likely_values : Verdict::values;
  const bool beside_bits = !beside_wholes && !beside_fractions;
  if (counts && length > 2) {
    // Weights may count up by chance, unless they have fractions and the run is long.
    constexpr i64 kLongRun = 8;
    const bool apart = beside_bits || (beside_fractions && length >= kLongRun);
    return apart ? Verdict::likely_names : Verdict::doubtful;
  }
  // Names are of another kind than what they name, and unlike sparse weights are seldom 0.
  const bool full = zeros <= 1;
  if (fractions) {
    return beside_bits && full && weights > 1 ? Verdict::likely_values : Verdict::values;
  }
  if (!full) {
    return beside_bits && (weights > 1 || never_falls) ? Verdict::likely_values : Verdict::values;
  }
  if (!beside_wholes) return length > 2 && weights > 1 ? Verdict::doubtful : Verdict::likely_values;
  const bool ordered = counts || (length > 2 && (rises || falls));
  return ordered || beside_fractions ? Verdict::likely_values : Verdict::values;
}

void GridEdges::see(i64 row, i64 col, double value) {
  if (all_.counts) all_.see(value);
  if (row == 0) top_.see(value);
  if (col == 0) left_.see(value);
  if (row > 0 && (col > 0 || labelled_)) top_.see_beside(value);
  if (col > 0 && (row > 0 || headed_)) left_.see_beside(value);
}

GridEdges::Verdict GridEdges::judge(Axis axis, Shape shape) const {
  const bool alone = (shape.rows == 1 && !headed_) || (shape.cols == 1 && !labelled_);
  if (alone || (axis == Axis::rows ? shape.rows : shape.cols) == 1) return Verdict::values;
  const Verdict verdict = (axis == Axis::rows ? top_ : left_).judge();
  // No header goes on counting through the rows, as in 1 2 3 above 4 5 6.
  if (all_.counts) return std::min(verdict, Verdict::likely_values);
  if (verdict >= Verdict::doubtful && (axis == Axis::rows ? headed_ : labelled_)) {
    return verdict == Verdict::likely_names ? Verdict::doubtful : Verdict::likely_values;
  }
  // Without its corner, the other edge would be too short to be known for names as well.
  const Edge& other = axis == Axis::rows ? left_ : top_;
  return other.counts && other.length == 3 ? std::min(verdict, Verdict::doubtful) : verdict;
}

}  // namespace maskforge
