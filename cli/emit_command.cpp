#include "base/files.h"
#include "cache/records.h"
#include "cli/layers.h"
#include "io/matrix_file.h"
#include "tuner/search.h"

namespace maskforge::cli {
namespace {

struct EmitFlags {
  ProblemFlags problem;
  std::string arch;
  Text family;
  Text config;
  Text binary;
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
  std::string offered;
  for (const Candidate& candidate : candidates) {
    const Config& config = candidate.config;
    if (config.layout == Layout::dense) continue;
    if (!flags.family || config.family == flags.family) return config;
    if (offered.find(config.family) == std::string::npos) {
      offered += (offered.empty() ? "" : ", ") + config.family;
    }
  }
  refuse("the family {} has no source for this problem on {}; use one of {}",
         excerpt(flags.family.value_or("")), flags.arch, offered);
}

// The first takes the name itself, and the others NAME.1.EXTENSION and so on.
std::filesystem::path binary_path(std::filesystem::path path, std::size_t index) {
  if (index == 0) return path;
  return path.replace_extension(fmt::format(".{}{}", index, path.extension().string()));
}

void check_binary_path(const std::string& path, std::span<const std::string> inputs) {
  check_writable(path);
  for (const std::string& input : inputs) {
    std::error_code ignored;
    if (std::filesystem::equivalent(path, Source(input).file, ignored))
      refuse("the binary would overwrite the input {}; name another file", printable(input));
  }
}

void emit(const EmitFlags& flags) {
  const Target target = generic_target(flags.arch);
  const i64 batch = parse_batch("emit", flags.problem.batch);
  if (flags.binary) check_binary_path(*flags.binary, flags.problem.layer.paths);
  const Problem problem = flags.problem.load().first_problem_on(target, batch);
  const Config config = choose(flags, required_candidates(problem, target));
  const Plan plan = make_plan(problem, target, config, Binding::baked);
  const auto kernels = plan.kernels();
  if (kernels.empty()) refuse("the family {} calls a library, and has no source", config.family);

  for (std::size_t i = 0; flags.binary && i < kernels.size(); ++i) {
    write_file(binary_path(*flags.binary, i),
               compiler_for(target).compile(kernels[i]->source, target.arch).code);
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
  const Command command = root.command("emit", "Print the source of the best guess; needs no GPU");
  auto& flags = command.on_run<EmitFlags>(emit);
  flags.problem.add_to(command, {"passes", "compact", "layouts"});
  command.required("--arch", "ARCH", flags.arch, "Such as sm_80, sm_90a or x86-64-v3");
  command.option("--family", "NAME", flags.family, "Take the best guess of this kernel family");
  command.option("--config", "JSON", flags.config, "Take this config, as 'db show' prints it");
  command.option("--cubin,--object", "FILE", flags.binary,
                 "Also compile the source into this file");
}

}  // namespace maskforge::cli
