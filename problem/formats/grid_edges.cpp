#include "problem/formats/grid_edges.h"

#include <cmath>

#include "problem/matrix.h"

namespace maskforge {

void GridEdges::Edge::see(double value) {
  const bool first = length++ == 0;
  zeros += value == 0 ? 1 : 0;
  weights += is_weight(value) ? 1 : 0;
  fractions |= value != std::floor(value);
  counts &= first ? !is_weight(value) : value == last + 1;
  rises &= first || value > last;
  falls &= first || value < last;
  last = value;
}

void GridEdges::see(i64 row, i64 col, double value) {
  const bool top = row == 0 && !headed_;
  const bool left = col == 0 && !labelled_;
  if (top) top_.see(value);
  if (left) left_.see(value);
  if (top || left || !is_weight(value)) return;
  inner_weights_ = true;
  inner_fractions_ |= value != std::floor(value);
}

GridEdges::Verdict GridEdges::judge(Axis axis, Shape shape) const {
  const Edge& edge = axis == Axis::rows ? top_ : left_;
  const bool alone = (shape.rows == 1 && !headed_) || (shape.cols == 1 && !labelled_);
  if (edge.length == 0 || alone || (axis == Axis::rows ? shape.rows : shape.cols) == 1) {
    return Verdict::values;
  }
  // 0, 1 is how two columns are numbered, and also a row of any mask.
  if (edge.weights == 0) {
    return edge.counts && edge.length == 2 ? Verdict::likely_values : Verdict::values;
  }
  if (edge.counts && edge.length > 2) {
    // Weights may count up by chance, unless they have fractions and the run is long.
    constexpr i64 kLongRun = 8;
    const bool apart = !inner_weights_ || (inner_fractions_ && edge.length >= kLongRun);
    return apart ? Verdict::likely_names : Verdict::doubtful;
  }
  // Names are of another kind than what they name, and unlike sparse weights are seldom 0.
  const bool full = edge.zeros <= 1;
  if (!inner_weights_) {
    return !edge.fractions || (full && edge.weights > 1) ? Verdict::doubtful : Verdict::values;
  }
  if (edge.fractions || !full) return Verdict::values;
  if (inner_fractions_) return Verdict::doubtful;
  const bool ordered = edge.counts || (edge.length > 2 && (edge.rises || edge.falls));
  return ordered ? Verdict::likely_values : Verdict::values;
}

}  // namespace maskforge
