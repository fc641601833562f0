// Whether stored winners are good enough, and which of two are better.
#pragma once

#include "cache/store.h"
#include "tuner/search.h"

namespace maskforge {

// What winners must come up to. By default, any that can run as they are do.
struct Standard {
  Effort effort = Effort::quick;
  std::optional<double> budget_s = 0;  // absent: the search must not have been cut short
  std::string compiler;                // its identity; empty for any
};

enum class Flaw { missing, damaged, generator, compiler, effort };

template <>
struct Names<Flaw> {
  static constexpr std::string_view kWhat = "flaw";
  static constexpr std::array kNames{"missing", "damaged", "generator", "compiler", "effort"};
};

// Flaw::generator or Flaw::compiler, if the winner is stale. An empty `compiler` stands for any.
std::optional<Flaw> staleness(const Winner& winner, const std::string& compiler);

std::optional<Flaw> find_flaw(std::span<const Winner> winners, const Standard& standard);
std::optional<Flaw> find_flaw(const Record& record, const Standard& standard);

// The best of two sets of winners for one problem. Neither the order of a series of such steps nor
// a repeat changes the outcome. docs/database.md gives the rules.
std::vector<Winner> best_winners(std::span<const Winner> some, std::span<const Winner> others);

}  // namespace maskforge
