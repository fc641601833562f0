#include "tuner/guess.h"

#include "runtime/engine/shortlist.h"
#include "runtime/engine/stored_winner.h"
#include "tuner/search.h"

namespace maskforge {
namespace {

// A config that this compiler cannot compile gives way to the next.
class Guesser {
 public:
  Guesser(Builder& builder, const Problem& problem)
      : builder_(builder),
        problem_(problem),
        shortlist_(required_candidates(problem, builder.target())) {}

  // The compiles of all layouts start at once.
  void store_into(Store& store) {
    std::vector<Guess> guesses;
    for (const Layout layout : problem_.operation->layouts()) {
      if (std::optional<Guess> guess = start(layout, Binding::baked))
        guesses.push_back(std::move(*guess));
    }
    std::vector<Winner> winners;
    std::vector<Binary> binaries;
    for (Guess& guess : guesses) {
      if (const std::optional<ProgramPair> programs = finish_pair(guess)) {
        winners.push_back(winner_of(*problem_.operation, *programs, builder_.target(),
                                    builder_.compiler(), binaries));
        winners.back().estimate_us = guess.candidate.estimate_us;
      } else if (guess.candidate.config.layout == Layout::bsr) {
        fail("no kernel could be compiled; the first failure: {}", failure_);
      }
    }
    store.put_winners(problem_, builder_.target(), winners, binaries);
  }

 private:
  struct Guess {
    Candidate candidate;
    std::future<Program> program;
  };

  // Only the kernel for misaligned calls is live.
  std::optional<Guess> start(Layout layout, Binding binding) {
    const std::optional<Candidate> best =
        binding == Binding::baked ? shortlist_.best(layout) : shortlist_.best_universal(layout);
    if (!best) return std::nullopt;
    return Guess{*best, builder_.build(problem_, best->config, binding)};
  }

  std::optional<Program> finish(Guess& guess, Binding binding) {
    while (true) {
      try {
        return guess.program.get();
      } catch (const InputError&) {
        throw;
      } catch (const Error& error) {
        if (failure_.empty()) failure_ = error.what();
      }
      shortlist_.strike(guess.candidate.config);
      std::optional<Guess> next = start(guess.candidate.config.layout, binding);
      if (!next) return std::nullopt;
      guess = std::move(*next);
    }
  }

  std::optional<ProgramPair> finish_pair(Guess& guess) {
    std::optional<Program> main = finish(guess, Binding::baked);
    if (!main) return std::nullopt;
    if (main->plan.requirements.empty()) return ProgramPair{std::move(*main)};
    std::optional<Guess> universal = start(guess.candidate.config.layout, Binding::live);
    std::optional<Program> fallback = universal ? finish(*universal, Binding::live) : std::nullopt;
    if (!fallback) return std::nullopt;
    return ProgramPair{std::move(*main), std::move(fallback)};
  }

  Builder& builder_;
  const Problem& problem_;
  Shortlist shortlist_;
  std::string failure_;
};

}  // namespace

void store_guesses(Builder& builder, Store& store, const Problem& problem) {
  Guesser(builder, problem).store_into(store);
}

}  // namespace maskforge
