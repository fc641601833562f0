#include "runtime/engine/shortlist.h"

#include <algorithm>

namespace maskforge {

std::optional<Candidate> Shortlist::best(Layout layout) const {
  for (const Candidate& each : candidates_) {
    if (each.config.layout == layout) return each;
  }
  return std::nullopt;
}

std::optional<Candidate> Shortlist::best_universal(Layout layout) const {
  for (const Candidate& each : candidates_) {
    if (each.universal && each.config.layout == layout) return each;
  }
  return std::nullopt;
}

void Shortlist::strike(const Config& config) {
  constexpr int kStrikesOfFamily = 3;
  constexpr int kMaxStrikes = 24;
  std::erase_if(candidates_, [&](const Candidate& each) { return each.config == config; });
  if (++strikes_[config.family] % kStrikesOfFamily == 0) {
    std::ranges::stable_partition(
        candidates_, [&](const Candidate& each) { return each.config.family != config.family; });
  }
  if (++total_strikes_ >= kMaxStrikes) candidates_.clear();
}

}  // namespace maskforge
