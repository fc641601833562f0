#include "runtime/engine.h"

#include <fmt/format.h>

#include "generator/family.h"
#include "problem/hash.h"
#include "runtime/log.h"
#include "runtime/tune_request.h"

namespace maskforge {
namespace {

std::optional<Config> parse_config(const Winner& winner) {
  try {
    return Config::from_json(winner.config);
  } catch (const InputError& error) {
    log_line("warning: {}", error.what());
    return std::nullopt;
  }
}

}  // namespace

Engine::Engine(std::shared_ptr<Device> device, const LibraryOptions& options,
               std::filesystem::path executable)
    : device_(std::move(device)),
      on_miss_(options.on_miss),
      executable_(std::move(executable)),
      databases_(options.database, options.read_only_databases) {}

void Engine::warm_up() {
  const char byte = 0;
  device_->copy(device_->allocate(1).get(), &byte, 1);
  databases_.winners({});
}

KernelSet Engine::request(const Request& request) {
  request.rules.check();
  std::vector<Bucket> points;
  for (const i64 batch : buckets(request.batches)) {
    look_up(points.emplace_back(Bucket{{request.operation, batch}}));
  }
  resolve_misses(request, points);

  std::vector<LayoutTimes> times;
  for (const Bucket& bucket : points) {
    LayoutTimes& by_layout = times.emplace_back();
    for (const Option& option : bucket.options) by_layout[option.config.layout] = option.time_us;
  }
  const std::vector<Layout> layouts = choose_layouts(times, request.rules);
  KernelSet kernels;
  for (std::size_t i = 0; i < points.size(); ++i) {
    kernels.push_back(load(points[i], layouts.at(i), request.name));
  }
  return kernels;
}

// A bucket hits if it has a winner in plain BSR, the one layout that every request allows.
void Engine::look_up(Bucket& bucket) {
  const Key key = Key::of(bucket.problem, device_->target());
  const std::vector<Winner> winners = databases_.winners(key);
  std::vector<Candidate> candidates;
  bucket.options.clear();
  for (const Winner& winner : winners) {
    const double time_us = std::max(winner.time_us.value_or(1), 1e-3);
    auto stored = stored_programs(winner, [&](const auto& id) { return databases_.binary(id); });
    if (stored) {
      bucket.options.push_back(
          {stored->main.plan.config, Origin::tuned, time_us, std::move(stored)});
    } else if (on_miss_ != MissPolicy::fail) {
      if (candidates.empty()) candidates = all_candidates(bucket.problem, device_->target());
      const std::optional<Config> config = parse_config(winner);
      if (config && is_candidate(candidates, *config)) {
        bucket.options.push_back({*config, Origin::recompiled, time_us});
      }
    }
  }
  const bool hit = std::ranges::any_of(
      bucket.options, [](const Option& option) { return option.config.layout == Layout::bsr; });
  if (!hit) bucket.options.clear();
  bucket.miss = hit ? "" : describe_miss(key, !winners.empty());
}

std::string Engine::describe_miss(const Key& key, bool has_unusable_winner) {
  std::string cause = "no database has this mask";
  if (has_unusable_winner) {
    cause = "its winner is damaged, or is from another version of maskforge";
  } else if (const std::vector<Key> others = databases_.nearest(key); !others.empty()) {
    cause = fmt::format("the nearest record has {}", fmt::join(key.differences(others[0]), "; "));
  }
  for (const std::string& trouble : databases_.troubles()) cause += "; " + trouble;
  return fmt::format("no tuned kernel for mask {} at batch {}: {}", key.mask_hash, key.batch,
                     cause);
}

void Engine::resolve_misses(const Request& request, std::vector<Bucket>& buckets) {
  const auto missed = [](const Bucket& bucket) { return bucket.options.empty(); };
  if (on_miss_ == MissPolicy::tune && std::ranges::any_of(buckets, missed)) {
    tune_in_child(executable_, {request.operation, request.batches, request.name, device_->spec(),
                                databases_.path_for_tuning()});
    for (Bucket& bucket : buckets) look_up(bucket);
  }
  for (const Bucket& bucket : buckets) {
    if (!missed(bucket)) continue;
    log_line("{}", bucket.miss);
    databases_.record_miss(bucket.problem, device_->target(), request.name);
  }
  for (Bucket& bucket : buckets) {
    if (!missed(bucket)) continue;
    if (on_miss_ != MissPolicy::heuristic) throw MissError(bucket.miss);
    guess(bucket);
  }
}

void Engine::guess(Bucket& bucket) {
  const Key key = Key::of(bucket.problem, device_->target());
  const std::vector<Candidate> candidates = all_candidates(bucket.problem, device_->target());
  const auto offer = [&](const Candidate& candidate, Origin origin) {
    for (const Option& option : bucket.options) {
      if (option.config.layout == candidate.config.layout) return;
    }
    bucket.options.push_back({candidate.config, origin, candidate.estimate_us});
  };
  for (const Key& other : databases_.nearest(key)) {
    if (other.operation != key.operation || other.arch != key.arch || other.batch != key.batch)
      continue;
    for (const Winner& winner : databases_.winners(other)) {
      const auto found = std::ranges::find(candidates, parse_config(winner), &Candidate::config);
      if (found != candidates.end()) offer(*found, Origin::borrowed);
    }
  }
  for (const Candidate& candidate : candidates) offer(candidate, Origin::heuristic);
}

Kernel Engine::load(const Bucket& bucket, Layout layout, const std::string& name) {
  const Option& option = *std::ranges::find(bucket.options, layout,
                                            [](const Option& each) { return each.config.layout; });
  ProgramPair programs = option.stored ? *option.stored : compile(bucket.problem, option.config);
  if (!device_->can_run(programs.main.plan)) {
    log_line("warning: {}: a library that its winner needs is missing", printable(name));
    programs = {std::move(programs.fallback.value())};
  }
  Kernel kernel{{bucket.problem.batch, option.origin, programs.main.plan.config.family,
                 name_of(layout), std::nullopt, bucket.miss},
                load(programs.main),
                programs.fallback ? load(*programs.fallback) : nullptr};
  if (bucket.miss.empty() && programs.main.plan.config == option.config) {
    kernel.info.time_us = option.time_us;
  }
  return kernel;
}

ProgramPair Engine::compile(const Problem& problem, const Config& config) {
  const Target& target = device_->target();
  std::vector<Binary> fresh;
  const auto build = [&](const Config& chosen, Binding binding) {
    Program program{make_plan(problem, target, chosen, binding)};
    for (const KernelLaunch* kernel : program.plan.kernels()) {
      const std::string key = device_->compiler().binary_key(kernel->source, target.arch);
      std::optional<Binary> binary = databases_.binary(key);
      if (!binary) {
        log_line("compiling {}", chosen.to_json());
        binary = fresh.emplace_back(
            Binary{key, device_->compiler().compile(kernel->source, target.arch).code});
      }
      program.binaries.push_back(std::move(*binary));
    }
    return program;
  };
  ProgramPair programs{build(config, Binding::baked)};
  if (!programs.main.plan.requirements.empty()) {
    programs.fallback =
        build(fallback_config(all_candidates(problem, target), config.layout), Binding::live);
  }
  databases_.keep(fresh);
  return programs;
}

std::shared_ptr<const LoadedProgram> Engine::load(const Program& program) {
  std::string identity = hash_bytes(encode_plan(program.plan));
  for (const Binary& binary : program.binaries) identity += binary.key;
  const std::scoped_lock lock(mutex_);
  std::shared_ptr<const LoadedProgram>& loaded = loaded_[identity];
  if (!loaded) {
    const Plan& plan = program.plan;
    loaded = std::make_shared<LoadedProgram>(LoadedProgram{{.config = plan.config,
                                                            .workspace_bytes = plan.workspace_bytes,
                                                            .requirements = plan.requirements},
                                                           device_->load(program)});
  }
  return loaded;
}

}  // namespace maskforge
