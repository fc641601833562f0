#include "tuner/worker/thread_tie.h"

#include <algorithm>

#include "generator/cpu/threads.h"

namespace maskforge {

std::optional<Config> twin_with_more_threads(std::span<const Candidate> candidates,
                                             const Config& leader) {
  constexpr double kFarFaster = 1.8;
  const Candidate& own = *std::ranges::find(candidates, leader, &Candidate::config);
  const Candidate& twin = *std::ranges::find_if(candidates, [&](const Candidate& each) {
    return cpu::differ_only_in_threads(each.config, leader);
  });
  const bool promising = twin.config.number("threads") > leader.number("threads") &&
                         kFarFaster * twin.estimate_us < own.estimate_us;
  return promising ? std::optional(twin.config) : std::nullopt;
}

}  // namespace maskforge
