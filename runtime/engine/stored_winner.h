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
Winner winner_of(const ProgramPair& programs, const Target& target, const Compiler& compiler,
                 std::vector<Binary>& binaries);

// The target that a stored winner was planned for.
Target target_of(const Key& key, const Winner& winner);

using FindBinary = std::function<std::optional<Binary>(const std::string& key)>;

// Absent if the winner is stale, or any part of it is missing or damaged.
std::optional<ProgramPair> stored_programs(const Winner& winner, const FindBinary& find);

}  // namespace maskforge
