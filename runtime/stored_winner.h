#pragma once

#include <functional>

#include "runtime/device.h"

namespace maskforge {

// A kernel that runs every valid call: the fast program, and one for what that does not accept.
struct ProgramPair {
  Program main;
  std::optional<Program> fallback;  // absent if `main` requires nothing
};

// Sets the winner's plans and binary keys, and appends the binaries.
void store_programs(const ProgramPair& programs, Winner& winner, std::vector<Binary>& binaries);

using FindBinary = std::function<std::optional<Binary>(const std::string& key)>;

// Absent if the winner is stale, or any part of it is missing or damaged.
std::optional<ProgramPair> stored_programs(const Winner& winner, const FindBinary& find);

}  // namespace maskforge
