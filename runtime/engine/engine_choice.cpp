// Takes one option for each bucket, and compiles and loads it. One that fails gives way to the
// next.

#include "runtime/engine/engine.h"
#include "runtime/os/log.h"

namespace maskforge {

// Only a chosen option is tried, since that compiles, and may load a large library.
std::vector<Choice> Engine::choose(std::vector<Bucket>& buckets, const LayoutRules& rules) {
  std::vector<LayoutTimes> times;
  for (const Bucket& bucket : buckets) {
    LayoutTimes& by_layout = times.emplace_back();
    for (const Option& option : bucket.options)
      by_layout[option.config.layout] = option.cost_us.value_or(option.time_us);
  }
  const std::vector<Layout> layouts =
      choose_layouts(*buckets.front().problem.operation, times, rules);
  if (layouts.empty()) give_up(buckets);

  std::vector<Choice> choices;
  for (Bucket& bucket : buckets) {
    const Layout layout = layouts[choices.size()];
    const auto option = std::ranges::find(bucket.options, layout,
                                          [](const Option& each) { return each.config.layout; });
    const Readiness readiness = prepare(bucket, *option);
    if (readiness == Readiness::ready) {
      choices.push_back(choice_of(bucket, *option));
      continue;
    }
    bucket.options.erase(option);
    if (readiness == Readiness::config_failed && may_compile()) {
      if (const std::optional<Candidate> next = shortlist(bucket).best(layout))
        bucket.options.push_back({next->config, Origin::heuristic, next->estimate_us});
    }
    return choose(buckets, rules);
  }
  return choices;
}

void Engine::give_up(std::span<const Bucket> buckets) const {
  for (const Bucket& bucket : buckets) {
    if (bucket.failure.empty()) continue;
    const std::string message =
        fmt::format("no kernel for {} could be compiled and loaded; the first failure: {}",
                    bucket.key.text(), bucket.failure);
    if (on_miss_ == MissPolicy::fail) throw MissError(message);
    throw Error(message);
  }
  fail("every kernel for this layer failed when it was tuned; see 'maskforge db show'");
}

Engine::Readiness Engine::prepare(Bucket& bucket, Option& option) {
  if (option.kernel.main) return Readiness::ready;
  if (!option.programs) return compile(bucket, option);
  const Readiness stored = load_stored(bucket, option);
  if (stored != Readiness::config_failed || !may_compile() ||
      !is_candidate(shortlist(bucket).candidates(), option.config)) {
    return stored;
  }
  // Another compiler may have made a binary that this driver cannot load.
  option.origin = option.origin == Origin::tuned ? Origin::recompiled : Origin::heuristic;
  option.target.reset();
  return compile(bucket, option);
}

bool Engine::can_run(const Plan& plan) const {
  if (device_->can_run(plan)) return true;
  log_line("warning: {} needs a library that is missing", plan.config.to_json());
  return false;
}

Engine::Readiness Engine::load_stored(Bucket& bucket, Option& option) {
  const ProgramPair& programs = *option.programs;
  if (!can_run(programs.main.plan)) return Readiness::layout_ruled_out;
  try {
    const auto main = loader_.shared(programs.main);
    if (programs.fallback) option.kernel.fallback = loader_.shared(*programs.fallback);
    option.kernel.main = main;
    return Readiness::ready;
  } catch (const Error& error) {
    note_failure(bucket, option.config, error);
    return Readiness::config_failed;
  }
}

Engine::Readiness Engine::compile(Bucket& bucket, Option& option) {
  try {
    device_->compiler().identity();
  } catch (const Error& error) {
    fail("{}; and {}", bucket.miss, error.what());
  }
  const Target& target = device_->target();
  ProgramPair programs{{make_plan(bucket.problem, target, option.config, Binding::baked)}};
  if (!can_run(programs.main.plan)) return Readiness::layout_ruled_out;
  std::vector<Binary> fresh;
  Kernel kernel{.main = build(bucket, programs.main, fresh)};
  if (!kernel.main) return Readiness::config_failed;
  while (!programs.main.plan.requirements.empty() && !kernel.fallback) {
    const std::optional<Candidate> next = shortlist(bucket).best_universal(option.config.layout);
    if (!next) return Readiness::layout_ruled_out;
    programs.fallback = Program{make_plan(bucket.problem, target, next->config, Binding::live)};
    kernel.fallback = build(bucket, *programs.fallback, fresh);
  }
  databases_.keep(fresh);
  option.programs = std::move(programs);
  option.kernel = std::move(kernel);
  return Readiness::ready;
}

std::shared_ptr<const LoadedProgram> Engine::build(Bucket& bucket, Program& program,
                                                   std::vector<Binary>& fresh) {
  const Compiler& compiler = device_->compiler();
  const std::string& arch = device_->target().arch;
  const std::size_t earlier = fresh.size();
  try {
    for (const KernelLaunch* kernel : program.plan.kernels()) {
      const std::string key = compiler.binary_key(kernel->source, arch);
      std::optional<Binary> binary = databases_.binary(key);
      if (!binary) {
        log_line("compiling {}", program.plan.config.to_json());
        binary = fresh.emplace_back(Binary{key, compiler.compile(*kernel, arch).code});
      }
      program.binaries.push_back(std::move(*binary));
    }
    return loader_.shared(program);
  } catch (const Error& error) {
    note_failure(bucket, program.plan.config, error);
    fresh.resize(earlier);
    shortlist(bucket).strike(program.plan.config);
    return nullptr;
  }
}

void Engine::note_failure(Bucket& bucket, const Config& config, const Error& error) const {
  device_->allocate(1);  // throws if the device is full or has faulted, which no other kernel cures
  log_line("warning: {} cannot be used: {}", config.to_json(), error.what());
  if (bucket.failure.empty()) bucket.failure = error.what();
}

Choice Engine::choice_of(const Bucket& bucket, const Option& option) const {
  Kernel kernel = option.kernel;
  kernel.info = {bucket.problem.batch, option.origin, option.config.family,
                 name_of(option.config.layout)};
  if (option.origin == Origin::tuned || option.origin == Origin::recompiled) {
    kernel.info.time_us = option.time_us;
  } else {
    kernel.info.miss =
        bucket.miss.empty() ? "its winner cannot be used here: " + bucket.failure : bucket.miss;
  }
  return {std::move(kernel), *option.programs, option.target.value_or(device_->target())};
}

}  // namespace maskforge
