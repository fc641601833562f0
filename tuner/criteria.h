// Whether stored winners are good enough, and which of two are better.
#pragma once

#include "cache/store.h"
#include "tuner/search.h"

namespace maskforge {

// What winners must come up to. By default, any that can run as they are do.
struct AcceptanceCriteria {
  Effort effort = Effort::quick;
  std::optional<double> budget_s = 0;  // absent: the search must not have been cut short
  std::string compiler;                // its identity; empty for any
};

enum class RetuneReason { missing, damaged, generator, compiler, effort };
constexpr std::string_view noun_of(RetuneReason /*any*/) { return "retune reason"; }

// Refuses a record whose masks are damaged, or whose operation this version does not know.
Problem problem_of(const Record& record);

// The record, with its winners revalidated. A store that can be written keeps their new stamp. The
// functions below go by the stamp.
Record revalidated_record(Store& store, const Key& key);

std::optional<RetuneReason> retune_reason(std::span<const Winner> winners,
                                          const AcceptanceCriteria& criteria);
std::optional<RetuneReason> retune_reason(const Record& record, const AcceptanceCriteria& criteria);

// Null if there is none.
const Winner* dense_winner(std::span<const Winner> winners);
std::optional<double> dense_time(std::span<const Winner> winners);
std::optional<Energy> dense_energy(std::span<const Winner> winners);

// The best of two sets of winners for one problem. Neither the order of a series of such steps nor
// a repeat changes the outcome. docs/database.md gives the rules.
std::vector<Winner> best_winners(std::span<const Winner> some, std::span<const Winner> others);

}  // namespace maskforge
