#pragma once

#include <map>

#include "problem/operation.h"

namespace maskforge {

struct LayoutRules {
  bool compact = false;  // rules out the layouts that are dense
  int layouts = 1;       // that a layer may hold

  void check() const;
  bool allows(const Operation& operation, Layout layout) const {
    return !compact || !operation.is_dense(layout);
  }
};

// For one batch, the time of the best kernel in each layout.
using LayoutTimes = std::map<Layout, double>;

// A layout for each batch, such that the geometric mean of the times is least. Empty if the rules
// leave some batch without one.
std::vector<Layout> choose_layouts(const Operation& operation, std::span<const LayoutTimes> batches,
                                   const LayoutRules& rules);

}  // namespace maskforge
