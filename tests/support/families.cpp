#include "support/families.h"

#include <set>

namespace maskforge::test {
namespace {

std::vector<Candidate> candidates_of(const std::string& name, const Problem& problem,
                                     const Target& target) {
  for (const Family* family : families(target)) {
    if (family->name() == name) return family->candidates(problem, target);
  }
  fail("there is no family {}", name);
}

bool is_sparse(const Candidate& candidate) { return candidate.config.layout != Layout::dense; }

}  // namespace

std::vector<std::string> families_taking(const Draw& draw, const Target& target) {
  std::set<std::string> names;
  Random random(0);
  for (int i = 0; i < 300; ++i) {
    const Problem problem = draw(random);
    for (const Family* family : families(target)) {
      if (!names.contains(family->name()) && !family->candidates(problem, target).empty())
        names.insert(family->name());
    }
  }
  return {names.begin(), names.end()};
}

Problem draw_for(const std::string& family, const Draw& draw, const Target& target,
                 Random& random) {
  for (int attempt = 0; attempt < 3000; ++attempt) {
    Problem problem = draw(random);
    const std::vector<Candidate> candidates = candidates_of(family, problem, target);
    if (std::ranges::any_of(candidates, is_sparse) || (!candidates.empty() && random.below(4) == 0))
      return problem;
  }
  fail("the family {} declines every problem", family);
}

Config random_config(const std::string& family, const Problem& problem, const Target& target,
                     Random& random) {
  const std::vector<Candidate> candidates = candidates_of(family, problem, target);
  if (candidates.empty()) fail("the family {} declines the problem", family);
  const Candidate* chosen = &candidates[random.below(std::ssize(candidates))];
  for (int i = 0; i < 3 && !is_sparse(*chosen); ++i)
    chosen = &candidates[random.below(std::ssize(candidates))];
  return chosen->config;
}

std::vector<Config> best_configs(const Problem& problem, const Target& target) {
  std::vector<Config> best;
  std::set<std::string> seen;
  for (const Candidate& each : all_candidates(problem, target)) {
    if (each.config.layout == Layout::bsr && seen.insert(each.config.family).second)
      best.push_back(each.config);
  }
  if (best.empty()) fail("every family declines the problem");
  return best;
}

Config best_config(const std::string& family, const Problem& problem, const Target& target) {
  for (const Config& config : best_configs(problem, target)) {
    if (config.family == family) return config;
  }
  fail("the family {} declines the problem", family);
}

}  // namespace maskforge::test
