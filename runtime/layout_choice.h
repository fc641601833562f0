#pragma once

#include <map>

#include "problem/layout.h"

namespace maskforge {

struct LayoutRules {
  bool compact = false;  // rules out the dense layout
  int layouts = 1;       // that a layer may hold

  void check() const;
};

// For one batch, the time of the best kernel in each layout.
using LayoutTimes = std::map<Layout, double>;

// A layout for each batch, such that the geometric mean of the times is least. Empty if the rules
// leave some batch without one.
std::vector<Layout> choose_layouts(std::span<const LayoutTimes> batches, const LayoutRules& rules);

}  // namespace maskforge
