// What the readers of sparse formats collect.
#pragma once

#include "io/formats/value_check.h"
#include "problem/mask/matrix.h"

namespace maskforge {

// Stored entries in any order. Memory follows their number, whatever the shape.
class Entries {
 public:
  Entries(Shape shape, Content content);

  Shape shape() const { return shape_; }
  Traits& traits() { return traits_; }

  void reserve(i64 count);
  // Counts from 0, and refuses a place outside the shape and a value that is not finite.
  void add(i64 row, i64 col, double value);

  // Makes the values truth values, whose sum is at most 1.
  void saturate() { saturated_ = true; }

  // Duplicates are summed, and zeros stay stored.
  Matrix to_matrix() &&;

 private:
  struct Place {
    i32 row;
    i32 col;
  };

  Shape shape_;
  Content content_;
  Traits traits_;
  ValueCheck check_;
  bool saturated_ = false;
  std::vector<Place> places_;
  std::vector<double> values_;
};

}  // namespace maskforge
