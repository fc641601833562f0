#include <fmt/format.h>

#include "cache/records.h"
#include "cli/layers.h"
#include "tuner/search.h"

namespace maskforge::cli {
namespace {

struct EmitFlags : Command {
  const std::string& arch = required("--arch", "ARCH", "Such as sm_80, sm_90a or x86-64-v3");
  const Text& family = option("--family", "NAME", "Take the best guess of this kernel family");
  const Text& config = option("--config", "JSON", "Take this config, as 'db show' prints it");
  const Text& binary = option("--cubin,--object", "FILE", "Also compile the source into this file");
  ProblemFlags problem{*this, {"passes", "compact", "layouts"}};
};

Config choose(const EmitFlags& flags, std::span<const Candidate> candidates) {
  if (flags.config) {
    if (flags.family) refuse("--config names its family; leave out --family");
    Config config = Config::from_json(*flags.config);
    if (!is_candidate(candidates, config)) {
      refuse("the config does not fit this mask, batch and architecture; take one from 'db show'");
    }
    return config;
  }
  Words offered;
  for (const Candidate& candidate : candidates) {
    const Config& config = candidate.config;
    if (config.layout == Layout::dense) continue;
    if (!flags.family || config.family == flags.family) return config;
    if (std::ranges::count(offered, config.family) == 0) offered.push_back(config.family);
  }
  refuse("the family {} has no source for this problem on {}; use one of {}",
         excerpt(flags.family.value_or("")), flags.arch, fmt::join(offered, ", "));
}

// The first takes the name itself, and the others NAME.1.EXTENSION and so on.
std::filesystem::path binary_path(std::filesystem::path path, std::size_t index) {
  if (index == 0) return path;
  return path.replace_extension(fmt::format(".{}{}", index, path.extension().string()));
}

void emit(const EmitFlags& flags) {
  const Target target = generic_target(flags.arch);
  const i64 batch = parse_batch("emit", flags.problem.batch);
  if (flags.binary) check_output(*flags.binary, flags.problem.layer.paths);
  const Problem problem = flags.problem.load().first_problem_on(target, batch);
  const Config config = choose(flags, required_candidates(problem, target));
  const Plan plan = make_plan(problem, target, config, Binding::baked);
  const auto kernels = plan.kernels();
  if (kernels.empty()) refuse("the family {} calls a library, and has no source", config.family);

  for (std::size_t i = 0; flags.binary && i < kernels.size(); ++i) {
    write_file(binary_path(*flags.binary, i),
               compiler_for(target).compile(*kernels[i], target.arch).code);
  }
  const std::string_view comment = target.is_cpu() ? ";" : "//";
  fmt::print("{0} mask {1}, batch {2}, {3}\n{0} {4}\n", comment, Key::of(problem, target).mask_hash,
             batch, target.arch, config.to_json());
  for (std::size_t i = 0; i < kernels.size(); ++i) {
    if (kernels.size() > 1) fmt::print("{} kernel {} of {}\n", comment, i + 1, kernels.size());
    fmt::print("{}", kernels[i]->source);
  }
}

}  // namespace

void add_emit_command(const Command& root) {
  root.add("emit", "Print the source of the best guess; needs no GPU", emit);
}

}  // namespace maskforge::cli
