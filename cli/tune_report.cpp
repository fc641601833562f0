#include "cli/tune_report.h"

#include "cli/output.h"
#include "cli/shard_balance.h"
#include "problem/training.h"
#include "runtime/layout_choice.h"

namespace maskforge::cli {
namespace {

// Adds the winners that a layer will use for its next operation's jobs.
void choose_winners(const TuneReport& report, const LayerSettings& settings,
                    std::vector<const Winner*>& chosen) {
  std::vector<LayoutTimes> times;
  for (std::size_t job = chosen.size(); times.size() < settings.batches.size(); ++job) {
    LayoutTimes& by_layout = times.emplace_back();
    for (const Winner& winner : report.summary.results[job].winners) {
      by_layout[parse_name<Layout>(winner.layout)] = winner.time_us.value_or(1);
    }
  }
  const std::vector<Layout> layouts = choose_layouts(times, {settings.compact, settings.layouts});
  if (layouts.empty()) fail("the database lost winners while they were being tuned");
  for (const Layout layout : layouts) {
    const std::vector<Winner>& winners = report.summary.results[chosen.size()].winners;
    chosen.push_back(&*std::ranges::find(winners, name_of(layout), &Winner::layout));
  }
}

// One for each job.
std::vector<const Winner*> chosen_winners(const TuneReport& report) {
  std::vector<const Winner*> chosen;
  for (const Layer& layer : report.model.layers) {
    for (std::size_t i = 0; i < operation_count(layer.settings.parameters); ++i)
      choose_winners(report, layer.settings, chosen);
  }
  return chosen;
}

std::string label_of(const TuneJob& job) {
  const Operation& operation = *job.problem.operation;
  return operation.is_live() ? fmt::format("{} ({})", job.name, operation.name()) : job.name;
}

const Winner* dense_winner(std::span<const Winner> winners) {
  const auto dense = std::ranges::find(winners, name_of(Layout::dense), &Winner::layout);
  return dense == winners.end() ? nullptr : &*dense;
}

std::string dense_family(std::span<const Winner> winners) {
  const Winner* const dense = dense_winner(winners);
  return dense == nullptr ? "" : dense->family;
}

const char* status_of(const TuneResult& result) { return result.cached ? "cached" : "tuned"; }

void print_as_json(const TuneReport& report, std::span<const Winner* const> chosen) {
  Json results = Json::array();
  for (std::size_t i = 0; i < chosen.size(); ++i) {
    const Key key = Key::of(report.jobs[i].problem, report.target);
    const TuneResult& result = report.summary.results[i];
    results.push_back({{"name", report.jobs[i].name},
                       {"mask_hash", key.mask_hash},
                       {"operation", key.operation},
                       {"parameters", parse_or_text(key.parameters)},
                       {"batch", key.batch},
                       {"status", status_of(result)},
                       {"family", chosen[i]->family},
                       {"layout", chosen[i]->layout},
                       {"config", parse_or_text(chosen[i]->config)},
                       {"time_us", to_json(chosen[i]->time_us)},
                       {"dense_us", to_json(dense_time(result.winners))},
                       {"dense_family", dense_family(result.winners)},
                       {"trials", result.trials}});
  }
  Json skipped = Json::array();
  for (const auto& [name, reason] : report.model.skipped)
    skipped.push_back({{"name", name}, {"reason", reason}});
  Json shards = Json::array();
  for (const ShardBalance& balance : shard_balances(report.model, chosen)) {
    shards.push_back({{"name", balance.name},
                      {"batch", balance.batch},
                      {"blocks", balance.blocks},
                      {"block_imbalance", imbalance(balance.blocks)},
                      {"time_us", balance.times_us},
                      {"time_imbalance", imbalance(balance.times_us)}});
  }
  print_json({{"device", report.target.device},
              {"arch", report.target.arch},
              {"database", report.database.string()},
              {"compiles", report.summary.compiles},
              {"trials", report.summary.trials},
              {"seconds", report.seconds},
              {"results", std::move(results)},
              {"skipped", std::move(skipped)},
              {"shards", std::move(shards)}});
}

void print_balances(std::span<const ShardBalance> balances) {
  if (balances.empty()) return;
  std::vector<std::vector<std::string>> rows{{"sharded layer", "shards", "batch", "most blocks",
                                              "block imbalance", "slowest us", "time imbalance"}};
  for (const ShardBalance& balance : balances) {
    rows.push_back({balance.name, std::to_string(balance.blocks.size()),
                    std::to_string(balance.batch), std::to_string(std::ranges::max(balance.blocks)),
                    fmt::format("{:.2f}x", imbalance(balance.blocks)),
                    format_time(std::ranges::max(balance.times_us)),
                    fmt::format("{:.2f}x", imbalance(balance.times_us))});
  }
  fmt::print("\n");
  print_table(rows);
}

void print_as_table(const TuneReport& report, std::span<const Winner* const> chosen) {
  std::vector<std::vector<std::string>> rows{{"layer", "shape", "block", "density", "batch",
                                              "kernel", "layout", "time us", "dense us", "dense by",
                                              "speed-up", "status"}};
  int dense_wins = 0;
  for (std::size_t i = 0; i < chosen.size(); ++i) {
    const TuneJob& job = report.jobs[i];
    const Mask mask = job.problem.operation->masks().front();
    const std::optional<double> dense_us = dense_time(report.summary.results[i].winners);
    rows.push_back({label_of(job), to_string(mask.shape()), to_string(mask.block()),
                    fmt::format("{:.1f}%", 100 * mask.density()), std::to_string(job.problem.batch),
                    chosen[i]->family, chosen[i]->layout, format_time(chosen[i]->time_us),
                    format_time(dense_us), dense_family(report.summary.results[i].winners),
                    format_speedup(chosen[i]->time_us, dense_us),
                    status_of(report.summary.results[i])});
    dense_wins += chosen[i]->layout == name_of(Layout::dense) ? 1 : 0;
  }
  print_table(rows);
  print_balances(shard_balances(report.model, chosen));
  if (dense_wins > 0) {
    fmt::print(
        "\nDense is fastest in {} of {} cases, so those layers hold the whole matrix. Larger "
        "blocks or a lower density would pay; --compact keeps them sparse.\n",
        dense_wins, chosen.size());
  }
  fmt::print("\n{}: {} compiles and {} trials in {:.1f} s; the winners are in {}\n",
             report.target.device, report.summary.compiles, report.summary.trials, report.seconds,
             printable(report.database.string()));
}

}  // namespace

std::optional<double> dense_time(std::span<const Winner> winners) {
  const Winner* const dense = dense_winner(winners);
  return dense == nullptr ? std::nullopt : dense->time_us;
}

void print_progress(std::size_t done, std::size_t total, const TuneJob& job,
                    const TuneResult& result) {
  if (result.cached || result.winners.empty()) return;
  const Winner& best = result.winners.front();
  fmt::print(stderr, "[{}/{}] {}, batch {}: {} us by {}, best of {} trials\n", done, total,
             printable(label_of(job)), job.problem.batch, format_time(best.time_us), best.family,
             result.trials);
}

void print_report(const TuneReport& report, bool json) {
  (json ? print_as_json : print_as_table)(report, chosen_winners(report));
}

}  // namespace maskforge::cli
