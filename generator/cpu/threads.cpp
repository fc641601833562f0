#include "generator/cpu/threads.h"

#include <algorithm>
#include <set>

namespace maskforge::cpu {

void vary_threads(SearchSpace& space, int asked, const Target& target) {
  const int maximum = asked > 0 ? asked : target.processors;
  std::set<int> counts{maximum, (maximum + 1) / 2};
  for (int count = 1; count < maximum; count *= 4) counts.insert(count);
  space.vary("threads", counts);
  space.vary("tasks", [](const Config& so_far) {
    return so_far.number("threads") == 1 ? std::vector{1} : std::vector{1, 4};
  });
}

i64 tasks_of(const Config& config) { return config.number("threads") * config.number("tasks"); }

bool differ_only_in_threads(const Config& a, const Config& b) {
  const auto alike = [](const auto& ours, const auto& theirs) {
    return ours == theirs || ours.first == "threads" || ours.first == "tasks";
  };
  return a.family == b.family && a.layout == b.layout &&
         std::ranges::equal(a.knobs, b.knobs, alike);
}

double launch_us(const Config& config, double clocks, double repeated_clocks) {
  constexpr double kClocksPerUs = 3000;
  constexpr double kTaskClocks = 300;
  constexpr double kHandOverClocks = 700;
  const double threads = config.number("threads");
  const double tasks = config.number("tasks");
  // Cores are never quite equally fast, and all wait for the last task.
  const double imbalance = threads > 1 ? 1 + 0.04 / tasks : 1;
  return (clocks / threads * imbalance + tasks * (kTaskClocks + repeated_clocks) +
          (threads - 1) * kHandOverClocks) /
         kClocksPerUs;
}

}  // namespace maskforge::cpu
