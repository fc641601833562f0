#include "runtime/layout_choice.h"

#include <cmath>
#include <set>

namespace maskforge {

void LayoutRules::check() const {
  if (layouts != 1 && layouts != 2) refuse("a layer can hold 1 or 2 layouts, not {}", layouts);
}

std::vector<Layout> choose_layouts(const Operation& operation, std::span<const LayoutTimes> batches,
                                   const LayoutRules& rules) {
  std::set<Layout> allowed;
  for (const LayoutTimes& times : batches) {
    for (const auto& [layout, time] : times) {
      if (rules.allows(operation, layout)) allowed.insert(layout);
    }
  }
  std::vector<Layout> best;
  double best_score = HUGE_VAL;
  for (const Layout first : allowed) {
    for (const Layout second : rules.layouts > 1 ? allowed : std::set{first}) {
      std::vector<Layout> choice;
      double score = 0;
      for (const LayoutTimes& times : batches) {
        const auto time = [&](Layout l) { return times.contains(l) ? times.at(l) : HUGE_VAL; };
        choice.push_back(time(second) < time(first) ? second : first);
        score += std::log(time(choice.back()));
      }
      if (score < best_score) {
        best_score = score;
        best = std::move(choice);
      }
    }
  }
  return best;
}

}  // namespace maskforge
