// Finds the options for each bucket of a request. engine_choice.cpp takes one of them.

#include "runtime/engine/engine.h"

#include <fmt/format.h>

#include <cmath>

#include "generator/cpu/threads.h"
#include "runtime/engine/tune_request.h"
#include "runtime/os/log.h"

namespace maskforge {
namespace {

constexpr std::string_view kUnusable = "is damaged, or is from another version of maskforge";

double time_of(const Winner& winner) { return std::max(winner.expected_us(), 1e-3); }

// Joules, as a time at the best winner's power, since a guess may have to be ranked among them.
std::optional<double> cost_us_of(const Winner& winner, const Winner& best) {
  if (!winner.energy || !best.energy) return std::nullopt;
  const double us = 1e6 * winner.energy->joules / best.energy->watts;
  return std::isnormal(us) && us > 0 ? std::optional(us) : std::nullopt;  // a row may be damaged
}

// A config may have won where better ones were not on offer, as tensor cores are not without tf32.
bool is_promising(const Candidate& lent, std::span<const Candidate> candidates) {
  constexpr double kMaxSlowdown = 2;
  return std::ranges::none_of(candidates, [&](const Candidate& each) {
    return each.config.layout == lent.config.layout &&
           kMaxSlowdown * each.estimate_us < lent.estimate_us;
  });
}

}  // namespace

Engine::Engine(std::shared_ptr<Device> device, const LibraryOptions& options,
               std::filesystem::path executable)
    : device_(std::move(device)),
      on_miss_(options.on_miss),
      executable_(std::move(executable)),
      databases_(options.database, options.read_only_databases, options.miss_file),
      loader_(device_) {}

void Engine::warm_up() {
  const ForkGuard guard;
  const char byte = 0;
  device_->copy(device_->allocate(1).get(), &byte, 1);
}

void Engine::refresh(const std::shared_ptr<const Operation>& operation, std::span<Choice> choices,
                     const std::set<Layout>& layouts) {
  const Databases::Session session(databases_);
  for (Choice& choice : choices) {
    Bucket bucket = bucket_for({operation, choice.kernel.info.batch});
    const Key& key = bucket.key;
    const std::vector<Winner> winners = databases_.winners(key, operation);
    if (winners.empty()) databases_.retry_miss(key);
    for (const Winner& winner : winners) {
      std::optional<Option> option = stored_option(key, winner);
      if (option && layouts.contains(option->config.layout) &&
          load_stored(bucket, *option) == Readiness::ready) {
        choice = choice_of(bucket, *option);
        break;
      }
    }
  }
}

std::vector<Choice> Engine::resolve(const Request& request) {
  request.rules.check();
  std::vector<i64> batches =
      request.batches.empty() ? tuned_batches(request.operation) : request.batches;
  if (batches.empty()) batches = {1, 128, 4096};
  std::vector<Bucket> points;
  for (const i64 batch : buckets(batches)) points.push_back(bucket_for({request.operation, batch}));
  if (on_miss_ == MissPolicy::tune) tune_misses(request, points);
  const Databases::Session session(databases_);
  for (Bucket& bucket : points) {
    if (bucket.options.empty()) look_up(bucket);
  }
  resolve_misses(request, points);
  return choose(points, request.rules);
}

std::vector<i64> Engine::tuned_batches(const std::shared_ptr<const Operation>& operation) {
  const Databases::Session session(databases_);
  Key key = Key::of({operation, 0}, device_->target());
  std::vector<i64> batches;
  std::vector<i64> for_other_cores;
  for (const Key& other : databases_.nearest(key)) {
    key.batch = other.batch;
    if (key == other || other.stands_in_for(key)) batches.push_back(other.batch);
    if (key.differs_only_in_cores(other)) for_other_cores.push_back(other.batch);
  }
  return batches.empty() ? for_other_cores : batches;
}

Shortlist& Engine::shortlist(Bucket& bucket) {
  if (bucket.shortlist) return *bucket.shortlist;
  std::vector<Candidate> candidates = all_candidates(bucket.problem, device_->target());
  const auto rejected = databases_.rejected_configs(bucket.key);
  if (!rejected.empty()) {
    std::erase_if(candidates,
                  [&](const Candidate& each) { return rejected.contains(each.config.to_json()); });
  }
  return bucket.shortlist.emplace(std::move(candidates));
}

bool Engine::has_compiler() const {
  try {
    device_->compiler().identity();
    return true;
  } catch (const Error&) {
    return false;
  }
}

std::optional<Engine::Option> Engine::stored_option(const Key& key, const Winner& winner) {
  auto stored = stored_programs(winner, [&](const auto& id) { return databases_.binary(id); });
  if (!stored) return std::nullopt;
  return Option{stored->main.plan.config, winner.time_us ? Origin::tuned : Origin::unmeasured,
                time_of(winner), std::move(stored), target_of(key, winner)};
}

// A bucket is served if it has an option in plain BSR, the one layout that every request allows.
bool Engine::settle(Bucket& bucket) {
  const bool served = std::ranges::any_of(
      bucket.options, [](const Option& option) { return option.config.layout == Layout::bsr; });
  if (!served) bucket.options.clear();
  return served;
}

void Engine::look_up(Bucket& bucket) {
  const Key& key = bucket.key;
  const std::vector<Winner> winners = databases_.winners(key, bucket.problem.operation);
  bucket.options.clear();
  bucket.miss.clear();
  for (const Winner& winner : winners) {
    const std::optional<double> cost_us = cost_us_of(winner, winners.front());
    if (std::optional<Option> stored = stored_option(key, winner)) {
      bucket.options.emplace_back(std::move(*stored)).cost_us = cost_us;
    } else if (may_compile()) {
      log_line("warning: a winner for {} is stale or damaged", key.text());
      const std::optional<Config> config = Config::parse(winner.config);
      if (config && is_candidate(shortlist(bucket).candidates(), *config)) {
        bucket.options.push_back({*config, Origin::recompiled, time_of(winner)});
        bucket.options.back().cost_us = cost_us;
      }
    }
  }
  if (settle(bucket)) return;
  std::string cause = look_up_unmeasured(bucket);
  if (!winners.empty()) cause = fmt::format("its winner {}", kUnusable);
  if (cause.empty()) cause = databases_.describe_nearest(key);
  for (const std::string& trouble : databases_.troubles()) cause += "; " + trouble;
  bucket.miss =
      fmt::format("no tuned kernel for mask {} at batch {}: {}", key.mask_hash, key.batch, cause);
}

// A plan is right on any device of its architecture. But one for more SMs than there are may need
// a second wave of CTAs, so a fresh guess is better if there can be one.
std::string Engine::look_up_unmeasured(Bucket& bucket) {
  const Key& key = bucket.key;
  std::string found;
  for (const Key& other : databases_.unmeasured_keys(key)) {
    found = fmt::format("it has only an unmeasured winner, for {}", other.device_text());
    const bool oversized = !device_->target().is_cpu() && other.processors > key.processors;
    const bool can_do_better =
        on_miss_ == MissPolicy::tune || (on_miss_ == MissPolicy::heuristic && oversized);
    if (can_do_better && has_compiler()) break;
    const std::set<std::string> rejected = databases_.rejected_configs(key);
    for (const Winner& winner : databases_.winners(other, bucket.problem.operation)) {
      std::optional<Option> stored = stored_option(other, winner);
      if (stored && !rejected.contains(winner.config)) bucket.options.push_back(std::move(*stored));
    }
    if (settle(bucket)) break;
    found = fmt::format("its unmeasured winner failed a trial, {}", kUnusable);
  }
  return found;
}

// No session is open while the tuner runs, or a fork would wait for it.
void Engine::tune_misses(const Request& request, std::vector<Bucket>& buckets) {
  TuneRequest missed{request.operation, {}, request.name, device_->spec()};
  {
    const Databases::Session session(databases_);
    for (Bucket& bucket : buckets) {
      look_up(bucket);
      if (bucket.options.empty()) missed.batches.push_back(bucket.problem.batch);
    }
    if (missed.batches.empty()) return;
    missed.database = databases_.path_for_tuning();
  }
  tune_in_child(executable_, missed);
}

void Engine::resolve_misses(const Request& request, std::vector<Bucket>& buckets) {
  for (const Bucket& bucket : buckets) {
    if (bucket.miss.empty()) continue;
    log_line("{}", bucket.miss);
    databases_.record_miss(bucket.problem, device_->target(), request.name);
  }
  for (Bucket& bucket : buckets) {
    if (!bucket.options.empty()) continue;
    // A launcher such as torchrun sets the count of threads, which must not cost a CPU its winners.
    const Key& key = bucket.key;
    const auto lends = [&](const Key& other) { return key.differs_only_in_cores(other); };
    if (on_miss_ != MissPolicy::heuristic && std::ranges::none_of(databases_.nearest(key), lends))
      throw MissError(bucket.miss);
    guess(bucket);
  }
}

void Engine::guess(Bucket& bucket) {
  const Key& key = bucket.key;
  const std::span<const Candidate> candidates = shortlist(bucket).candidates();
  const auto offer = [&](const Candidate& candidate, Origin origin) {
    for (const Option& option : bucket.options) {
      if (option.config.layout == candidate.config.layout) return;
    }
    bucket.options.push_back({candidate.config, origin, candidate.estimate_us});
  };
  for (const Key& other : databases_.nearest(key)) {
    if (other.operation != key.operation || other.arch != key.arch || other.batch != key.batch ||
        other.device.empty()) {
      continue;
    }
    for (const Winner& winner : databases_.winners(other)) {
      const std::optional<Config> lent = Config::parse(winner.config);
      if (!lent) continue;
      const auto found = std::ranges::find_if(candidates, [&](const Candidate& each) {
        return device_->target().is_cpu() ? cpu::differ_only_in_threads(each.config, *lent)
                                          : each.config == *lent;
      });
      if (found != candidates.end() && is_promising(*found, candidates))
        offer(*found, Origin::borrowed);
    }
  }
  for (const Candidate& candidate : candidates) offer(candidate, Origin::heuristic);
}

}  // namespace maskforge
