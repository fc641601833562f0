// Other work can take a CPU's further cores away for a whole search. Few threads then tie with
// many, though on free cores they take several times as long. So the cost model breaks such a tie.
#pragma once

#include <optional>
#include <span>

#include "generator/family.h"

namespace maskforge {

// The leader's kernel on more threads, if the cost model expects that to be far faster.
// `candidates` are a CPU's, best guess first, and include the leader.
std::optional<Config> twin_with_more_threads(std::span<const Candidate> candidates,
                                             const Config& leader);

// Where such a twin takes under this many times as long as the leader, the two are tied.
constexpr double kThreadTie = 1.1;

}  // namespace maskforge
