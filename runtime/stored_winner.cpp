#include "runtime/stored_winner.h"

namespace maskforge {

void store_programs(const ProgramPair& programs, Winner& winner, std::vector<Binary>& binaries) {
  const auto store = [&](const Program& program) {
    for (const Binary& binary : program.binaries) {
      winner.binaries.push_back(binary.key);
      binaries.push_back(binary);
    }
    return encode_plan(program.plan);
  };
  winner.generator = generator_version();
  winner.plan = store(programs.main);
  if (programs.fallback) winner.fallback_plan = store(*programs.fallback);
}

std::optional<ProgramPair> stored_programs(const Winner& winner, const FindBinary& find) {
  if (winner.generator != generator_version() || winner.plan.empty()) return std::nullopt;
  auto key = winner.binaries.begin();
  const auto load = [&](const Bytes& stored, Program& program) {
    program.plan = decode_plan(stored);
    for (std::size_t left = program.plan.kernels().size(); left > 0; --left) {
      std::optional<Binary> binary = key == winner.binaries.end() ? std::nullopt : find(*key++);
      if (!binary) return false;
      program.binaries.push_back(std::move(*binary));
    }
    return true;
  };
  ProgramPair programs;
  if (!load(winner.plan, programs.main)) return std::nullopt;
  if (!winner.fallback_plan.empty() && !load(winner.fallback_plan, programs.fallback.emplace())) {
    return std::nullopt;
  }
  return programs;
}

}  // namespace maskforge
