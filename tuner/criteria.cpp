#include "tuner/criteria.h"

#include <cmath>

#include "runtime/engine/stored_winner.h"

namespace maskforge {
namespace {

// Winners of different ranks are never mixed, since their layouts may differ.
auto rank_of(const Winner& winner) {
  return std::pair(winner.time_us.has_value(), winner.generator == generator_version());
}

// A total order, but for what thoroughness() covers. The best comes first.
auto order_of(const Winner& winner) {
  return std::tie(winner.energy, winner.time_us, winner.estimate_us, winner.config, winner.tuned_at,
                  winner.generator, winner.compiler, winner.family, winner.shared_bytes,
                  winner.binaries, winner.plan, winner.fallback_plan);
}

// A search that ran to its end counts for more than a wider one that was cut short.
auto thoroughness(const Winner& winner) {
  return std::tuple(winner.budget_s.value_or(HUGE_VAL), find_name<Effort>(winner.effort),
                    winner.effort);
}

}  // namespace

Problem problem_of(const Record& record) {
  if (record.masks.empty()) refuse("{}: {}", record.key.text(record.names), record.damage);
  const i64 batch = buckets(std::array{record.key.batch}).front();
  return {make_operation(record.key.operation, record.key.parameters, record.masks), batch};
}

Record revalidated_record(Store& store, const Key& key) {
  Record record = store.record(key);
  if (record.winners.empty() || are_current(record.winners)) return record;
  try {
    if (revalidate(record.winners, key, problem_of(record).operation))
      store.restamp(key, record.winners);
  } catch (const Error&) {
    // The winners of an unknown problem stay stale, and a store that is only read keeps its stamp.
  }
  return record;
}

std::optional<RetuneReason> retune_reason(std::span<const Winner> winners,
                                          const AcceptanceCriteria& criteria) {
  if (winners.empty()) return RetuneReason::missing;
  for (const Winner& winner : winners) {
    if (winner.generator != generator_version()) return RetuneReason::generator;
    if (!criteria.compiler.empty() && winner.compiler != criteria.compiler)
      return RetuneReason::compiler;
  }
  const auto is_hurried = [&](const Winner& winner) {
    return winner.time_us &&
           (find_name<Effort>(winner.effort) < criteria.effort ||
            winner.budget_s.value_or(HUGE_VAL) < criteria.budget_s.value_or(HUGE_VAL));
  };
  if (std::ranges::any_of(winners, is_hurried)) return RetuneReason::effort;
  return std::nullopt;
}

std::optional<RetuneReason> retune_reason(const Record& record,
                                          const AcceptanceCriteria& criteria) {
  return record.damage.empty() ? retune_reason(record.winners, criteria) : RetuneReason::damaged;
}

const Winner* dense_winner(std::span<const Winner> winners) {
  const auto dense = std::ranges::find(winners, name_of(Layout::dense), &Winner::layout);
  return dense == winners.end() ? nullptr : &*dense;
}

std::optional<double> dense_time(std::span<const Winner> winners) {
  const Winner* const dense = dense_winner(winners);
  return dense == nullptr ? std::nullopt : dense->time_us;
}

std::optional<Energy> dense_energy(std::span<const Winner> winners) {
  const Winner* const dense = dense_winner(winners);
  return dense == nullptr ? std::nullopt : dense->energy;
}

std::vector<Winner> best_winners(std::span<const Winner> some, std::span<const Winner> others) {
  std::vector<Winner> all(some.begin(), some.end());
  all.insert(all.end(), others.begin(), others.end());
  std::pair top(false, false);
  for (const Winner& winner : all) top = std::max(top, rank_of(winner));
  std::vector<Winner> best;
  for (const Winner& winner : all) {
    if (rank_of(winner) != top) continue;
    const auto rival = std::ranges::find(best, winner.layout, &Winner::layout);
    if (rival == best.end()) {
      best.push_back(winner);
      continue;
    }
    // What beat a thorough search's winner need not be searched for again.
    const Winner thorough = thoroughness(winner) > thoroughness(*rival) ? winner : *rival;
    if (order_of(winner) < order_of(*rival)) *rival = winner;
    rival->effort = thorough.effort;
    rival->budget_s = thorough.budget_s;
  }
  return best;
}

}  // namespace maskforge
