#include "runtime/engine/layout_choice.h"

#include <cmath>
#include <set>

namespace maskforge {
namespace {

std::vector<Layout> fastest_among(const std::set<Layout>& offered,
                                  std::span<const LayoutTimes> batches, int layouts) {
  std::vector<Layout> best;
  double best_score = HUGE_VAL;
  for (const Layout first : offered) {
    for (const Layout second : layouts > 1 ? offered : std::set{first}) {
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

}  // namespace

void LayoutRules::check() const {
  if (layouts != 1 && layouts != 2) refuse("a layer can hold 1 or 2 layouts, not {}", layouts);
}

// Only a chosen layout is put to the rules, since that may build its mask and group its rows.
std::vector<Layout> choose_layouts(const Operation& operation, std::span<const LayoutTimes> batches,
                                   const LayoutRules& rules) {
  std::set<Layout> offered;
  for (const LayoutTimes& times : batches) {
    for (const auto& [layout, time] : times) offered.insert(layout);
  }
  while (true) {
    std::vector<Layout> chosen = fastest_among(offered, batches, rules.layouts);
    const auto barred = std::ranges::find_if_not(
        chosen, [&](Layout layout) { return rules.allows(operation, layout); });
    if (barred == chosen.end()) return chosen;
    offered.erase(*barred);
  }
}

}  // namespace maskforge
