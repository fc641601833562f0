#include "tuner/problem_tuner.h"

#include <array>
#include <cmath>

#include "runtime/engine/stored_winner.h"
#include "runtime/os/log.h"
#include "tuner/worker/energy.h"
#include "tuner/worker/thread_tie.h"

namespace maskforge {
namespace {

constexpr int kSeeds = 4;
constexpr int kAttempts = 3;  // to get a set of winners through their last check
constexpr int kSearchReplays = 3;
constexpr int kFinalReplays = 7;
constexpr std::size_t kFinalists = 6;
constexpr std::size_t kEnergyFinalists = 4;  // each takes most of a second
constexpr double kCutoff = 1.3;              // times the layout's best
// A commit takes as long as a trial, so good results wait this long at most for company.
constexpr std::chrono::milliseconds kCommitInterval{500};

class ProblemTuner {
 public:
  ProblemTuner(const TuningContext& context, const Problem& problem,
               const std::optional<Key>& leader)
      : context_(context),
        problem_(problem),
        target_(context.builder.target()),
        key_(Key::of(problem, target_)),
        leader_winners_(leader ? context.store.winners(*leader) : std::vector<Winner>()),
        dense_(shared_dense_winner()),
        candidates_(candidates()),
        search_(start_search(leader)),
        session_(context.worker, problem) {
    for (Trial& trial : context_.store.trials(key_, generator_version())) {
      // Any other failure may have been the machine's, so it is tried again.
      if (trial.status == TrialStatus::ok || trial.status == TrialStatus::wrong) {
        known_[trial.config] = std::move(trial);
      }
    }
  }

  int run(Deadline stop) {
    try {
      search(stop);
      for (int attempt = 1; !commit_winners(); ++attempt) {
        if (attempt == kAttempts) give_up();
      }
    } catch (const Stopped&) {
      commit_trials();
      throw;
    }
    return trials_run_;
  }

 private:
  void search(Deadline stop) {
    for (auto round = search_.next_round(); !round.empty(); round = search_.next_round()) {
      try_configs(round, stop);
    }
    commit_trials();
    // An earlier, wider search may have found what this one did not reach.
    for (const auto& [json, trial] : known_) {
      const std::optional<Config> config = Config::parse(json);
      if (config && is_candidate(candidates_, *config)) search_.record(*config, trial.time_us);
    }
  }

  // The dense layout does not depend on the mask, so its winner serves every mask of that shape.
  const Winner* shared_dense_winner() const {
    const bool has_dense = std::ranges::count(problem_.operation->layouts(), Layout::dense) > 0;
    return has_dense ? dense_winner(leader_winners_) : nullptr;
  }

  // What is learnt from a search that was cut short is no better.
  std::optional<double> limiting_budget_s() const {
    if (cut_short_) return context_.criteria.budget_s;
    std::optional<double> budget_s;
    for (const Winner& winner : leader_winners_) {
      if (winner.budget_s) budget_s = winner.budget_s;
    }
    return budget_s;
  }

  std::vector<Candidate> candidates() const {
    std::vector<Candidate> all = required_candidates(problem_, target_);
    if (dense_ != nullptr)
      std::erase_if(all, [](const Candidate& each) { return each.config.layout == Layout::dense; });
    return all;
  }

  Search start_search(const std::optional<Key>& leader) const {
    Store& store = context_.store;
    std::vector<Config> configs;
    const auto add = [&](const std::string& json) {
      if (const auto config = Config::parse(json)) configs.push_back(*config);
    };
    if (leader) {
      for (const Trial& trial : store.trials(*leader, generator_version())) {
        if (trial.status == TrialStatus::ok) add(trial.config);
      }
    }
    if (!configs.empty()) return Search::following(candidates_, std::move(configs));
    std::ranges::for_each(store.similar_configs(key_, problem_.operation->masks()[0], kSeeds), add);
    return {candidates_, std::move(configs), context_.criteria.effort};
  }

  double estimate_us(const Program& program) const {
    return std::ranges::find(candidates_, program.plan.config, &Candidate::config)->estimate_us;
  }

  std::future<Program> build(const Config& config, Binding binding = Binding::live) {
    return context_.builder.build(problem_, config, binding);
  }

  std::vector<Trial> measure(std::vector<Program> programs, int replays, double cutoff_us,
                             bool energy = false) {
    std::chrono::duration<double, std::micro> expected{};
    for (const Program& program : programs) expected += time_allowed(estimate_us(program), replays);
    if (energy) expected += std::chrono::duration<double>(kEnergySecondsAllowed) * programs.size();
    return session_.measure({.programs = std::move(programs),
                             .replays = replays,
                             .cutoff_us = cutoff_us,
                             .energy = energy},
                            context_.timeout + expected);
  }

  std::vector<Trial> measure_finalists(std::vector<Program> programs) {
    return measure(std::move(programs), kFinalReplays, 0, key_.is_for_energy());
  }

  void try_configs(std::span<const Config> configs, Deadline stop) {
    const auto out_of_time = [&](const Config& config) {
      const bool skip = Deadline::clock::now() > stop && search_.best_us(config.layout);
      cut_short_ |= skip;
      return skip;
    };
    // Compiles run a bounded distance ahead, so that little is wasted when the budget ends.
    constexpr std::size_t kAhead = 48;
    std::vector<std::future<Program>> programs(configs.size());
    for (std::size_t i = 0, started = 0; i < configs.size(); ++i) {
      for (; started < std::min(configs.size(), i + kAhead); ++started) {
        if (known_.contains(configs[started].to_json()) || out_of_time(configs[started])) continue;
        programs[started] = build(configs[started]);
      }
      if (programs[i].valid() && !out_of_time(configs[i])) try_config(configs[i], programs[i]);
      const auto result = known_.find(configs[i].to_json());
      if (result != known_.end()) search_.record(configs[i], result->second.time_us);
    }
  }

  void try_config(const Config& config, std::future<Program>& pending) {
    std::optional<Program> program = finish(config, pending);
    if (!program) return;
    const double cutoff_us = kCutoff * search_.best_us(config.layout).value_or(0);
    note(measure({std::move(*program)}, kSearchReplays, cutoff_us).at(0));
  }

  std::optional<Program> finish(const Config& config, std::future<Program>& pending) {
    try {
      return pending.get();
    } catch (const Error& error) {
      note({config.to_json(), TrialStatus::failed, std::nullopt, error.what()});
      return std::nullopt;
    }
  }

  void note(const Trial& trial) {
    ++trials_run_;
    known_[trial.config] = uncommitted_.emplace_back(trial);
    if (trial.status != TrialStatus::ok) {
      last_failure_ = fmt::format("{} {}: {}", trial.config, name_of(trial.status), trial.message);
      log_line("{}", last_failure_);
    }
    if (trial.status != TrialStatus::ok || Deadline::clock::now() > committed_ + kCommitInterval) {
      commit_trials();
    }
  }

  void commit_trials() {
    if (uncommitted_.empty()) return;
    context_.store.put_trials(problem_, target_, generator_version(),
                              std::exchange(uncommitted_, {}));
    committed_ = Deadline::clock::now();
  }

  // Times or joules, as the objective is. Infinite for those that fail.
  std::map<Config, double> costs_side_by_side(std::span<const Config> configs) {
    std::vector<std::future<Program>> pending;
    for (const Config& config : configs) pending.push_back(build(config));
    std::vector<Program> programs;
    for (auto& program : pending) programs.push_back(program.get());
    const std::vector<Trial> trials = measure_finalists(std::move(programs));
    std::map<Config, double> costs;
    for (std::size_t i = 0; i < configs.size(); ++i) {
      const std::optional<Energy>& energy = trials[i].energy;
      costs[configs[i]] = energy ? energy->joules : trials[i].time_us.value_or(HUGE_VAL);
      if (trials[i].status == TrialStatus::wrong) note(trials[i]);
    }
    return costs;
  }

  // Puts first what won for the leader, since the order of times does not tell which that was.
  bool promote_leaders_winner(Layout layout, std::vector<Config>& ranking) const {
    const auto winner = std::ranges::find(leader_winners_, name_of(layout), &Winner::layout);
    if (winner == leader_winners_.end()) return false;
    const auto found = std::ranges::find(ranking, winner->config, &Config::to_json);
    if (found == ranking.end()) return false;
    std::rotate(ranking.begin(), found, found + 1);
    return true;
  }

  // The search's ranking, with its top few measured again.
  std::vector<Config> final_ranking(Layout layout) {
    std::vector<Config> ranking = search_.ranking(layout);
    if (ranking.size() < 2 || !search_.is_contender(layout)) return ranking;
    const bool energy = key_.is_for_energy();
    if (search_.is_following() && (!energy || promote_leaders_winner(layout, ranking)))
      return ranking;
    const auto finalists =
        std::span(ranking).first(std::min(energy ? kEnergyFinalists : kFinalists, ranking.size()));
    const auto costs = costs_side_by_side(finalists);
    std::ranges::stable_sort(finalists, {}, [&](const Config& config) { return costs.at(config); });
    return ranking;
  }

  void break_thread_tie(std::vector<Config>& ranking) {
    if (ranking.empty() || !target_.is_cpu()) return;
    const std::optional<Config> twin = twin_with_more_threads(candidates_, ranking.front());
    if (!twin || has_failed(*twin)) return;
    const auto times = costs_side_by_side(std::array{ranking.front(), *twin});
    if (times.at(*twin) >= kThreadTie * times.at(ranking.front())) return;
    std::erase(ranking, *twin);
    ranking.insert(ranking.begin(), *twin);
  }

  // An early start can place CTAs badly. Behind another kind of kernel it gains more than behind
  // its like, so it must lose clearly to be dropped.
  void try_unchained(std::vector<Config>& ranking) {
    constexpr double kClearGain = 0.95;
    if (ranking.empty() || !ranking.front().knobs.contains(Config::kChain)) return;
    const std::array twins{Config(ranking.front()).set(Config::kChain, 1),
                           Config(ranking.front()).set(Config::kChain, 0)};
    if (has_failed(twins[0]) || has_failed(twins[1])) return;
    const auto costs = costs_side_by_side(twins);
    const Config& better = twins.at(costs.at(twins[1]) < kClearGain * costs.at(twins[0]) ? 1 : 0);
    std::erase(ranking, better);
    ranking.insert(ranking.begin(), better);
  }

  bool has_failed(const Config& config) const {
    const auto earlier = known_.find(config.to_json());
    return earlier != known_.end() && earlier->second.status != TrialStatus::ok;
  }

  // The first config whose very binary passes. One that ever failed is out.
  std::optional<Program> first_verified(std::span<const Config> configs, Binding binding) {
    constexpr int kTries = 6;
    int tries = 0;
    for (const Config& config : configs) {
      if (has_failed(config)) continue;
      if (++tries > kTries) break;
      std::future<Program> pending = build(config, binding);
      std::optional<Program> program = finish(config, pending);
      if (!program) continue;
      const Trial trial = measure({*program}, 0, 0).at(0);
      if (trial.status == TrialStatus::ok) return program;
      note(trial);
    }
    return std::nullopt;
  }

  std::optional<ProgramPair> best_programs(Layout layout) {
    std::vector<Config> ranking = final_ranking(layout);
    break_thread_tie(ranking);
    try_unchained(ranking);
    std::optional<Program> main = first_verified(ranking, Binding::baked);
    if (!main) return std::nullopt;
    if (main->plan.requirements.empty()) return ProgramPair{std::move(*main)};
    std::vector<Config> universal;
    for (const Candidate& each : candidates_) {
      if (each.universal && each.config.layout == layout) universal.push_back(each.config);
    }
    std::optional<Program> fallback = first_verified(universal, Binding::live);
    if (!fallback) return std::nullopt;
    return ProgramPair{std::move(*main), std::move(fallback)};
  }

  // False if one of them fails its last check.
  bool commit_winners() {
    std::vector<ProgramPair> best;
    std::vector<Program> mains;
    for (const Layout layout : problem_.operation->layouts()) {
      if (std::optional<ProgramPair> programs = best_programs(layout)) {
        mains.push_back(programs->main);
        best.push_back(std::move(*programs));
      } else if (layout == Layout::bsr) {
        give_up();
      }
    }
    // Side by side, since the device's clock drifts and these times decide between the layouts.
    const std::vector<Trial> finals = measure_finalists(mains);
    if (std::ranges::count(finals, TrialStatus::ok, &Trial::status) < std::ssize(finals)) {
      blame(mains, finals);
      return false;
    }
    std::vector<Winner> winners;
    std::vector<Binary> binaries;
    for (std::size_t i = 0; i < best.size(); ++i) {
      Winner& winner = winners.emplace_back(
          winner_of(*problem_.operation, best[i], target_, context_.builder.compiler(), binaries));
      winner.time_us = finals[i].time_us;
      winner.energy = finals[i].energy;
      winner.estimate_us = estimate_us(best[i].main);
      winner.effort = name_of(context_.criteria.effort);
      winner.budget_s = limiting_budget_s();
    }
    if (dense_ != nullptr) winners.push_back(*dense_);
    // Good winners that another process has stored meanwhile stay, unless these are better.
    const auto combine = [this](std::span<const Winner> held, std::span<const Winner> own) {
      return best_winners(retune_reason(held, context_.criteria) ? own : held, own);
    };
    context_.store.put_winners(problem_, target_, winners, binaries, combine);
    return true;
  }

  // A fault takes down all that ran together, so those are tried again one by one.
  void blame(std::span<const Program> programs, std::span<const Trial> together) {
    for (std::size_t i = 0; i < programs.size(); ++i) {
      const Trial trial = together[i].status == TrialStatus::wrong
                              ? together[i]
                              : measure({programs[i]}, kFinalReplays, 0).at(0);
      if (trial.status != TrialStatus::ok) note(trial);
    }
  }

  [[noreturn]] void give_up() const {
    fail("no kernel worked for mask {} at batch {}; the last failure was {}", key_.mask_hash,
         key_.batch, last_failure_.empty() ? "in an earlier run" : last_failure_);
  }

  const TuningContext& context_;
  const Problem& problem_;
  const Target& target_;
  const Key key_;
  const std::vector<Winner> leader_winners_;
  const Winner* const dense_;  // among those, if it serves this problem too
  const std::vector<Candidate> candidates_;
  Search search_;
  WorkerClient::Session session_;
  std::map<std::string, Trial> known_;  // by config
  std::vector<Trial> uncommitted_;
  Deadline committed_ = Deadline::clock::now();
  std::string last_failure_;
  int trials_run_ = 0;
  bool cut_short_ = false;
};

}  // namespace

void check_objective(const Key& key, const Device& device) {
  try {
    if (key.is_for_energy()) device.check_energy_counter();
  } catch (const NoEnergyCounter& error) {
    fail("{} has no energy counter: {}. Nothing was tuned; use the objective time", device.spec(),
         error.what());
  }
}

int tune_problem(const TuningContext& context, const Problem& problem,
                 const std::optional<Key>& leader, Deadline stop) {
  return ProblemTuner(context, problem, leader).run(stop);
}

}  // namespace maskforge
