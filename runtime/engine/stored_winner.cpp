#include "runtime/engine/stored_winner.h"

namespace maskforge {

Winner winner_of(const ProgramPair& programs, const Target& target, const Compiler& compiler,
                 std::vector<Binary>& binaries) {
  const Config& config = programs.main.plan.config;
  Winner winner{.layout = name_of(config.layout),
                .family = config.family,
                .config = config.to_json(),
                .generator = generator_version(),
                .compiler = compiler.identity(),
                .shared_bytes = target.shared_bytes};
  const auto store = [&](const Program& program) {
    for (const Binary& binary : program.binaries) {
      winner.binaries.push_back(binary.key);
      binaries.push_back(binary);
    }
    return encode_plan(program.plan);
  };
  winner.plan = store(programs.main);
  if (programs.fallback) winner.fallback_plan = store(*programs.fallback);
  return winner;
}

Target target_of(const Key& key, const Winner& winner) {
  return {key.arch, key.device, static_cast<int>(key.processors),
          static_cast<int>(winner.shared_bytes)};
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
