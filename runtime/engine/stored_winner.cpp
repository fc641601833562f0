#include "runtime/engine/stored_winner.h"

#include "generator/family.h"
#include "runtime/os/log.h"

namespace maskforge {
namespace {

bool is_planned_alike(const Winner& winner, const Problem& problem, const Target& target,
                      std::span<const Candidate> candidates) {
  std::vector<std::string> keys;
  const auto matches = [&](const Bytes& stored, Binding binding) {
    const Config config = decode_plan(stored).config;
    if (!is_candidate(candidates, config)) return false;
    const Plan plan = make_plan(problem, target, config, binding);
    for (const KernelLaunch* kernel : plan.kernels())
      keys.push_back(binary_key(kernel->source, target.arch, winner.compiler));
    return encode_plan(plan, problem.operation->weight_format(config.layout)) == stored;
  };
  return matches(winner.plan, Binding::baked) &&
         (winner.fallback_plan.empty() || matches(winner.fallback_plan, Binding::live)) &&
         keys == winner.binaries;
}

}  // namespace

Winner winner_of(const Operation& operation, const ProgramPair& programs, const Target& target,
                 const Compiler& compiler, std::vector<Binary>& binaries) {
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
    return encode_plan(program.plan, operation.weight_format(config.layout));
  };
  winner.plan = store(programs.main);
  if (programs.fallback) winner.fallback_plan = store(*programs.fallback);
  return winner;
}

bool are_current(std::span<const Winner> winners) {
  return !winners.empty() && std::ranges::all_of(winners, [](const Winner& winner) {
    return winner.generator == generator_version() && !winner.plan.empty();
  });
}

bool revalidate(std::span<Winner> winners, const Key& key,
                const std::shared_ptr<const Operation>& operation) {
  if (winners.empty() || are_current(winners)) return false;
  const Problem problem{operation, key.batch};
  std::map<i64, std::vector<Candidate>> candidates;  // by the target's shared memory
  try {
    for (const Winner& winner : winners) {
      if (winner.plan.empty() || !Config::parse(winner.config)) return false;
      const Target target = target_of(key, winner);
      std::vector<Candidate>& offered = candidates[winner.shared_bytes];
      if (offered.empty()) offered = all_candidates(problem, target);
      if (!is_planned_alike(winner, problem, target, offered)) return false;
    }
  } catch (const Error& error) {
    log_line("the winners for {} cannot be planned again: {}", key.text(), error.what());
    return false;
  }
  for (Winner& winner : winners) winner.generator = generator_version();
  return true;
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
