#include "tuner/guess.h"

#include "runtime/stored_winner.h"
#include "tuner/search.h"

namespace maskforge {

void store_guesses(Builder& builder, Store& store, const Problem& problem) {
  const std::vector<Candidate> candidates = required_candidates(problem, builder.target());
  std::vector<std::pair<const Candidate*, std::future<Program>>> guesses;
  for (const Layout layout : problem.operation->layouts()) {
    const auto best = std::ranges::find(candidates, layout,
                                        [](const Candidate& each) { return each.config.layout; });
    if (best == candidates.end()) continue;
    guesses.emplace_back(&*best, builder.build(problem, best->config, Binding::baked));
  }
  std::vector<Winner> winners;
  std::vector<Binary> binaries;
  for (auto& [guess, pending] : guesses) {
    ProgramPair programs{pending.get()};
    if (!programs.main.plan.requirements.empty()) {
      const Config& universal = fallback_config(candidates, guess->config.layout);
      programs.fallback = builder.build(problem, universal, Binding::live).get();
    }
    Winner& winner =
        winners.emplace_back(winner_of(programs, builder.target(), builder.compiler(), binaries));
    winner.estimate_us = guess->estimate_us;
  }
  store.put_winners(problem, builder.target(), winners, binaries);
}

}  // namespace maskforge
