#include "cli/tune/tune_report.h"

#include "cli/output.h"
#include "cli/tune/shard_balance.h"
#include "cli/tune/tune_setup.h"

namespace maskforge::cli {
namespace {

// The winner that each job's layer will use.
std::vector<const Winner*> chosen_winners(const Campaign& campaign) {
  const std::vector<TuneResult>& results = campaign.summary.results;
  std::vector<const Winner*> chosen;
  for (const Request& request : campaign.requests) {
    std::vector<LayoutTimes> times;
    for (std::size_t job = chosen.size(); times.size() < request.batches.size(); ++job) {
      LayoutTimes& by_layout = times.emplace_back();
      for (const Winner& winner : results[job].winners) {
        by_layout[parse_name<Layout>(winner.layout)] = winner.expected_us();
      }
    }
    const std::vector<Layout> layouts = choose_layouts(*request.operation, times, request.rules);
    if (layouts.empty()) fail("the database lost winners while they were being tuned");
    for (const Layout layout : layouts) {
      const std::vector<Winner>& winners = results[chosen.size()].winners;
      chosen.push_back(&*std::ranges::find(winners, name_of(layout), &Winner::layout));
    }
  }
  return chosen;
}

std::vector<ShardBalance> balances_of(const TuneReport& report, const Campaign& campaign) {
  if (!report.whole_model || campaign.devices.empty()) return {};
  return shard_balances(report.model, chosen_winners(campaign));
}

const Winner* dense_winner(std::span<const Winner> winners) {
  const auto dense = std::ranges::find(winners, name_of(Layout::dense), &Winner::layout);
  return dense == winners.end() ? nullptr : &*dense;
}

std::string dense_family(std::span<const Winner> winners) {
  const Winner* const dense = dense_winner(winners);
  return dense == nullptr ? "" : dense->family;
}

const char* status_of(const TuneResult& result) {
  if (result.cached) return "cached";
  return result.measured_on.empty() ? "unmeasured" : "tuned";
}

Json describe(const TuneJob& job, const Key& key) {
  return {{"name", job.name},
          {"mask_hash", key.mask_hash},
          {"op", key.operation},
          {"parameters", parse_or_text(key.parameters)},
          {"batch", key.batch},
          {"device", key.device},
          {"processors", key.processors}};
}

void add_results(Json& results, const Campaign& campaign) {
  const std::vector<TuneJob> jobs = campaign.jobs();
  const std::vector<const Winner*> chosen = chosen_winners(campaign);
  for (std::size_t i = 0; i < jobs.size(); ++i) {
    const TuneResult& result = campaign.summary.results[i];
    results.emplace_back(describe(jobs[i], Key::of(jobs[i].problem, campaign.target)))
        .update({{"status", status_of(result)},
                 {"family", chosen[i]->family},
                 {"layout", chosen[i]->layout},
                 {"config", parse_or_text(chosen[i]->config)},
                 {"time_us", to_json(chosen[i]->time_us)},
                 {"dense_us", to_json(dense_time(result.winners))},
                 {"dense_family", dense_family(result.winners)},
                 {"trials", result.trials},
                 {"measured_on", result.measured_on.empty() ? Json() : Json(result.measured_on)}});
  }
}

void print_as_json(const TuneReport& report) {
  Json results = Json::array();
  Json shards = Json::array();
  int compiles = 0;
  int trials = 0;
  for (const Campaign& campaign : report.campaigns) {
    add_results(results, campaign);
    compiles += campaign.summary.compiles;
    trials += campaign.summary.trials;
    for (const ShardBalance& balance : balances_of(report, campaign)) {
      shards.push_back({{"name", balance.name},
                        {"batch", balance.batch},
                        {"device", campaign.target.device},
                        {"blocks", balance.blocks},
                        {"block_imbalance", imbalance(balance.blocks)},
                        {"time_us", balance.times_us},
                        {"time_imbalance", imbalance(balance.times_us)}});
    }
  }
  Json skipped = Json::array();
  for (const auto& [name, reason] : report.model.skipped)
    skipped.push_back({{"name", name}, {"reason", reason}});
  const Target& first = report.campaigns.front().target;
  print_json({{"device", first.device},
              {"arch", first.arch},
              {"database", report.database.string()},
              {"compiles", compiles},
              {"trials", trials},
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

// Says where layers are dense, and where they would be faster if they were.
void print_dense_notes(const Campaign& campaign, std::span<const Winner* const> chosen) {
  constexpr double kNoise = 1.05;
  int wins = 0;
  int forgone = 0;
  std::size_t job = 0;
  for (const Request& request : campaign.requests) {
    for (const std::size_t end = job + request.batches.size(); job < end; ++job) {
      const std::optional<double> time_us = chosen[job]->time_us;
      const std::optional<double> dense_us = dense_time(campaign.summary.results[job].winners);
      if (!time_us) continue;
      if (request.operation->is_dense(parse_name<Layout>(chosen[job]->layout))) {
        ++wins;
      } else if (!request.rules.compact && dense_us && *time_us > kNoise * *dense_us) {
        ++forgone;
      }
    }
  }
  if (wins > 0) {
    fmt::print(
        "\nDense is fastest in {} of {} cases, so those layers hold the whole matrix. Larger "
        "blocks or a lower density would pay; --compact keeps them sparse.\n",
        wins, chosen.size());
  }
  if (forgone > 0) {
    fmt::print(
        "\nDense would be faster in {} of {} cases, but a sparse layout suits those layers' other "
        "batches. --layouts 2 lets a layer hold two.\n",
        forgone, chosen.size());
  }
}

void print_as_table(const TuneReport& report, const Campaign& campaign) {
  const std::vector<TuneJob> jobs = campaign.jobs();
  if (jobs.empty()) return fmt::print("There is nothing to tune.\n");
  const std::vector<const Winner*> chosen = chosen_winners(campaign);
  std::vector<std::vector<std::string>> rows{{"layer", "shape", "block", "density", "batch",
                                              "kernel", "layout", "time us", "dense us", "dense by",
                                              "speed-up", "status"}};
  for (std::size_t i = 0; i < jobs.size(); ++i) {
    const TuneResult& result = campaign.summary.results[i];
    const std::vector<Mask> masks = jobs[i].problem.operation->masks();
    const std::string count = masks.size() > 1 ? fmt::format("{} of ", masks.size()) : "";
    const std::optional<double> dense_us = dense_time(result.winners);
    rows.push_back({label_of(jobs[i]), count + to_string(masks[0].shape()),
                    to_string(masks[0].block()), fmt::format("{:.1f}%", 100 * mean_density(masks)),
                    std::to_string(jobs[i].problem.batch), chosen[i]->family, chosen[i]->layout,
                    format_time(chosen[i]->time_us), format_time(dense_us),
                    dense_family(result.winners), format_speedup(chosen[i]->time_us, dense_us),
                    status_of(result)});
  }
  print_table(rows);
  print_balances(balances_of(report, campaign));
  print_dense_notes(campaign, chosen);
  const Target& target = campaign.target;
  fmt::print("\n{}: {} compiles and {} trials in {:.1f} s; the winners are in {}\n",
             target.device.empty() ? target.arch + ", unmeasured" : target.device,
             campaign.summary.compiles, campaign.summary.trials, report.seconds,
             printable(report.database.string()));
}

}  // namespace

std::vector<TuneJob> Campaign::jobs() const {
  std::vector<TuneJob> all;
  for (const Request& request : requests) {
    for (const i64 batch : request.batches)
      all.push_back({request.name, {request.operation, batch}});
  }
  return all;
}

double mean_density(std::span<const Mask> masks) {
  double sum = 0;
  for (const Mask& mask : masks) sum += mask.density();
  return sum / static_cast<double>(masks.size());
}

std::optional<double> dense_time(std::span<const Winner> winners) {
  const Winner* const dense = dense_winner(winners);
  return dense == nullptr ? std::nullopt : dense->time_us;
}

void print_report(const TuneReport& report, bool json) {
  if (json) return print_as_json(report);
  for (const Campaign& campaign : report.campaigns) {
    if (&campaign != report.campaigns.data()) fmt::print("\n");
    print_as_table(report, campaign);
  }
}

void print_check(const std::filesystem::path& database, std::span<const CheckedJob> jobs,
                 bool json) {
  Json results = Json::array();
  std::vector<std::vector<std::string>> rows{{"layer", "batch", "device", "why it is not tuned"}};
  for (const auto& [job, key, reason, explanation] : jobs) {
    results.emplace_back(describe(job, key))
        .update({{"status", reason ? "missing" : "cached"},
                 {"reason", reason ? Json(explanation) : Json()}});
    if (reason)
      rows.push_back({label_of(job), std::to_string(key.batch), key.device_text(), explanation});
  }
  if (json) return print_json({{"database", database.string()}, {"results", std::move(results)}});
  if (rows.size() > 1) return print_table(rows);
  fmt::print("All {} cases are in {}\n", jobs.size(), printable(database.string()));
}

}  // namespace maskforge::cli
