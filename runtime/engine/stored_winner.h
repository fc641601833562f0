#pragma once

#include <functional>

#include "runtime/device.h"

namespace maskforge {

// A kernel that runs every valid call: the fast program, and one for what that does not accept.
struct ProgramPair {
  Program main;
  std::optional<Program> fallback;  // absent if `main` requires nothing
};

// A winner that is not yet timed. Its binaries are appended to `binaries`.
Winner winner_of(const Operation& operation, const ProgramPair& programs, const Target& target,
                 const Compiler& compiler, std::vector<Binary>& binaries);

// Whether there are winners, and all are whole and bear this version's stamp.
bool are_current(std::span<const Winner> winners);

// Gives another version's winners this one's stamp, if planning their configs now gives the same
// plans, sources, headers and weight formats. That needs no device and no compiler. A problem's
// winners are stamped all or none, since a merge drops those with another stamp. Returns whether
// they were.
bool revalidate(std::span<Winner> winners, const Key& key,
                const std::shared_ptr<const Operation>& operation);

// The target that a stored winner was planned for.
Target target_of(const Key& key, const Winner& winner);

using FindBinary = std::function<std::optional<Binary>(const std::string& key)>;

// Absent if the winner lacks this version's stamp, or any part of it is missing or damaged.
std::optional<ProgramPair> stored_programs(const Winner& winner, const FindBinary& find);

}  // namespace maskforge
