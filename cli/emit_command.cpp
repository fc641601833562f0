#include "cli/flags.h"
#include "cli/layers.h"
#include "generator/family.h"
#include "problem/files.h"

namespace maskforge::cli {
namespace {

struct EmitFlags {
  std::string file;
  MaskFlags mask;
  OperationFlags operation;
  std::string arch;
  std::string batch;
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

void emit(const EmitFlags& flags) {
  const Target target = generic_target(flags.arch);
  const i64 batch = parse_batch("emit", flags.batch);
  if (flags.binary) check_writable(*flags.binary);
  const Layer layer = load_layer(flags.file, settings_from(flags.mask, flags.operation));
  const Problem problem{std::make_shared<Linear>(layer.mask, parameters_on(target, layer.settings)),
                        batch};
  const Config config = choose(flags, all_candidates(problem, target));
  const Plan plan = make_plan(problem, target, config, Binding::baked);
  if (plan.kernels().empty())
    refuse("the family {} calls a library, and has no source", config.family);

  const std::string& source = plan.kernels().front()->source;
  if (flags.binary)
    write_file(*flags.binary, compiler_for(target).compile(source, target.arch).code);
  fmt::print("{0} mask {1}, batch {2}, {3}\n{0} {4}\n{5}", target.is_cpu() ? ";" : "//",
             layer.mask.hash(), problem.batch, target.arch, config.to_json(), source);
}

}  // namespace

void add_emit_command(const Command& root) {
  const Command command = root.command("emit", "Print the source of the best guess; needs no GPU");
  auto& flags = command.on_run<EmitFlags>(emit);
  command.required("file", "FILE", flags.file, "A mask or weight file");
  command.required("--arch", "ARCH", flags.arch, "Such as sm_80, sm_90a or x86-64-v3");
  command.required("--batch", "M", flags.batch, "The batch to plan for");
  flags.mask.add_to(command);
  flags.operation.add_to(command);
  command.option("--family", "NAME", flags.family, "Take the best guess of this kernel family");
  command.option("--config", "JSON", flags.config, "Take this config, as 'db show' prints it");
  command.option("--cubin,--object", "FILE", flags.binary,
                 "Also compile the source into this file");
}

}  // namespace maskforge::cli
