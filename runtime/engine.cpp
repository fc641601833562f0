#include "runtime/engine.h"

#include <fmt/format.h>

#include "generator/cpu/threads.h"
#include "problem/hash.h"
#include "runtime/log.h"
#include "runtime/tune_request.h"

namespace maskforge {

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
  KernelSet kernels;
  for (const auto& [info, programs] : resolve(request)) {
    kernels.push_back(
        {info, load(programs.main), programs.fallback ? load(*programs.fallback) : nullptr});
  }
  return kernels;
}

std::vector<Choice> Engine::resolve(const Request& request) {
  request.rules.check();
  std::vector<i64> batches =
      request.batches.empty() ? tuned_batches(request.operation) : request.batches;
  if (batches.empty()) batches = {1, 128, 4096};
  std::vector<Bucket> points;
  for (const i64 batch : buckets(batches)) {
    look_up(points.emplace_back(Bucket{{request.operation, batch}}));
  }
  resolve_misses(request, points);
  const std::vector<const Option*> chosen = choose(points, request.rules);
  std::vector<Choice> choices;
  for (const Bucket& bucket : points) {
    const Option& option = *chosen[choices.size()];
    const auto time_us = bucket.miss.empty() ? std::optional(option.time_us) : std::nullopt;
    choices.push_back({{bucket.problem.batch, option.origin, option.config.family,
                        name_of(option.config.layout), time_us, bucket.miss},
                       *option.programs});
  }
  return choices;
}

std::vector<i64> Engine::tuned_batches(const std::shared_ptr<const Operation>& operation) {
  Key key = Key::of({operation, 0}, device_->target());
  std::vector<i64> batches;
  for (const Key& other : databases_.nearest(key)) {
    key.batch = other.batch;
    if (key == other) batches.push_back(other.batch);
  }
  return batches;
}

const std::vector<Candidate>& Engine::trusted_candidates(Bucket& bucket) {
  std::vector<Candidate>& candidates = bucket.candidates;
  if (!candidates.empty()) return candidates;
  candidates = all_candidates(bucket.problem, device_->target());
  const auto rejected = databases_.rejected_configs(Key::of(bucket.problem, device_->target()));
  if (rejected.empty()) return candidates;
  std::erase_if(candidates,
                [&](const Candidate& each) { return rejected.contains(each.config.to_json()); });
  return candidates;
}

// A bucket hits if it has a winner in plain BSR, the one layout that every request allows.
void Engine::look_up(Bucket& bucket) {
  const Key key = Key::of(bucket.problem, device_->target());
  const std::vector<Winner> winners = databases_.winners(key);
  bucket.options.clear();
  for (const Winner& winner : winners) {
    const double time_us = std::max(winner.time_us.value_or(1), 1e-3);
    auto stored = stored_programs(winner, [&](const auto& id) { return databases_.binary(id); });
    if (stored) {
      bucket.options.push_back(
          {stored->main.plan.config, Origin::tuned, time_us, std::move(stored)});
    } else if (on_miss_ != MissPolicy::fail) {
      const std::optional<Config> config = Config::parse(winner.config);
      if (config && is_candidate(trusted_candidates(bucket), *config)) {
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
  std::vector<i64> batches;
  for (const Bucket& bucket : buckets) {
    if (missed(bucket)) batches.push_back(bucket.problem.batch);
  }
  if (on_miss_ == MissPolicy::tune && !batches.empty()) {
    tune_in_child(executable_, {request.operation, batches, request.name, device_->spec(),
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
  const std::vector<Candidate>& candidates = trusted_candidates(bucket);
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
      const std::optional<Config> lent = Config::parse(winner.config);
      if (!lent) continue;
      const auto found = std::ranges::find_if(candidates, [&](const Candidate& each) {
        return device_->target().is_cpu() ? cpu::differ_only_in_threads(each.config, *lent)
                                          : each.config == *lent;
      });
      if (found != candidates.end()) offer(*found, Origin::borrowed);
    }
  }
  for (const Candidate& candidate : candidates) offer(candidate, Origin::heuristic);
}

// Only a chosen option is asked whether it can run here, since asking may load a large library.
std::vector<const Engine::Option*> Engine::choose(std::vector<Bucket>& buckets,
                                                  const LayoutRules& rules) {
  std::vector<LayoutTimes> times;
  for (const Bucket& bucket : buckets) {
    LayoutTimes& by_layout = times.emplace_back();
    for (const Option& option : bucket.options) by_layout[option.config.layout] = option.time_us;
  }
  const std::vector<Layout> layouts = choose_layouts(times, rules);
  if (layouts.empty())
    fail("every kernel for this layer failed when it was tuned; see 'maskforge db show'");

  std::vector<const Option*> chosen;
  for (Bucket& bucket : buckets) {
    const auto option = std::ranges::find(bucket.options, layouts[chosen.size()],
                                          [](const Option& each) { return each.config.layout; });
    if (!option->programs) option->programs = compile(bucket, option->config);
    if (!device_->can_run(option->programs->main.plan)) {
      log_line("warning: {} needs a library that is missing", option->config.to_json());
      bucket.options.erase(option);
      return choose(buckets, rules);
    }
    chosen.push_back(&*option);
  }
  return chosen;
}

ProgramPair Engine::compile(Bucket& bucket, const Config& config) {
  const Target& target = device_->target();
  std::vector<Binary> fresh;
  const auto build = [&](const Config& chosen, Binding binding) {
    Program program{make_plan(bucket.problem, target, chosen, binding)};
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
        build(fallback_config(trusted_candidates(bucket), config.layout), Binding::live);
  }
  databases_.keep(fresh);
  return programs;
}

std::shared_ptr<const LoadedProgram> Engine::load(const Program& program) {
  std::string identity = hash_bytes(encode_plan(program.plan));
  for (const Binary& binary : program.binaries) identity += binary.key;
  const std::scoped_lock lock(mutex_);
  std::shared_ptr<const LoadedProgram>& loaded = loaded_[identity];
  if (!loaded) loaded = std::make_shared<LoadedProgram>(program.plan, device_->load(program));
  return loaded;
}

}  // namespace maskforge
