#include "cli/tune/tune_report.h"

#include <numeric>

#include "cli/tune/tune_setup.h"

namespace maskforge::cli {
namespace {

// What came of one job.
struct Outcome {
  const Request& request;
  TuneJob job;
  const TuneResult& result;
  const Winner& chosen;  // which the layer will use
  std::optional<double> dense_us = dense_time(result.winners);

  std::string dense_family() const {
    const Winner* const dense = dense_winner(result.winners);
    return dense == nullptr ? "" : dense->family;
  }

  const char* status() const {
    if (result.cached) return "cached";
    return result.measured_on.empty() ? "unmeasured" : "tuned";
  }
};

std::vector<Outcome> outcomes_of(const Campaign& campaign) {
  const std::vector<TuneJob> jobs = campaign.jobs();
  std::vector<Outcome> outcomes;
  for (const Request& request : campaign.requests) {
    const auto results =
        std::span(campaign.summary.results).subspan(outcomes.size(), request.batches.size());
    std::vector<LayoutTimes> times;
    for (const TuneResult& result : results) {
      LayoutTimes& by_layout = times.emplace_back();
      for (const Winner& winner : result.winners)
        by_layout[parse_name<Layout>(winner.layout)] = winner.cost();
    }
    const std::vector<Layout> layouts = choose_layouts(*request.operation, times, request.rules);
    if (layouts.empty()) fail("the database lost winners while they were being tuned");
    for (std::size_t i = 0; i < results.size(); ++i) {
      const auto chosen =
          std::ranges::find(results[i].winners, name_of(layouts[i]), &Winner::layout);
      outcomes.push_back({request, jobs[outcomes.size()], results[i], *chosen});
    }
  }
  return outcomes;
}

// How evenly a layer's work at one batch falls on its tensor-parallel shards.
struct ShardBalance {
  std::string name;
  i64 batch = 0;
  std::vector<i64> blocks;  // for each shard, like the times
  std::vector<double> times_us;
};

std::vector<ShardBalance> balances_of(const TuneReport& report, const Campaign& campaign,
                                      std::span<const Outcome> outcomes) {
  if (!report.whole_model || campaign.devices.empty()) return {};
  std::vector<ShardBalance> balances;
  for (const Layer& layer : report.model.layers) {
    const std::vector<i64>& batches = layer.settings.batches;
    const auto own = outcomes.first(batches.size() * layer.settings.distinct_passes().size());
    outcomes = outcomes.subspan(own.size());
    if (!layer.shard) continue;
    if (layer.shard->index == 0) {
      for (const i64 batch : batches) balances.push_back({layer.shard->whole, batch});
    }
    for (ShardBalance& balance : std::span(balances).last(batches.size())) {
      i64& blocks = balance.blocks.emplace_back();
      for (const Mask& mask : layer.masks) blocks += mask.blocks();
      double& time_us = balance.times_us.emplace_back();
      for (const Outcome& each : own) {
        if (each.job.problem.batch == balance.batch) time_us += each.chosen.time_us.value_or(0);
      }
    }
  }
  return balances;
}

// The largest over the mean: all shards wait for the slowest, so 1 is best.
template <class Number>
double imbalance(const std::vector<Number>& amounts) {
  const double mean = std::accumulate(amounts.begin(), amounts.end(), 0.0) / amounts.size();
  return mean > 0 ? std::ranges::max(amounts) / mean : 1;
}

void print_as_json(const TuneReport& report) {
  Json results = Json::array();
  Json shards = Json::array();
  int compiles = 0;
  int trials = 0;
  for (const Campaign& campaign : report.campaigns) {
    const std::vector<Outcome> outcomes = outcomes_of(campaign);
    for (const Outcome& each : outcomes) {
      results.emplace_back(describe(each.job, Key::of(each.job.problem, campaign.target)))
          .update({{"status", each.status()},
                   {"family", each.chosen.family},
                   {"layout", each.chosen.layout},
                   {"config", parse_or_text(each.chosen.config)},
                   {"time_us", to_json(each.chosen.time_us)},
                   {"dense_us", to_json(each.dense_us)},
                   {"dense_family", each.dense_family()},
                   {"trials", each.result.trials},
                   {"measured_on", text_or_null(each.result.measured_on)}});
      add_energy(results.back(), each.chosen.energy, dense_energy(each.result.winners));
    }
    compiles += campaign.summary.compiles;
    trials += campaign.summary.trials;
    for (const ShardBalance& balance : balances_of(report, campaign, outcomes)) {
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
  Table rows{{"sharded layer", "shards", "batch", "most blocks", "block imbalance", "slowest us",
              "time imbalance"}};
  for (const ShardBalance& balance : balances) {
    rows.push_back({balance.name, std::to_string(balance.blocks.size()),
                    std::to_string(balance.batch), std::to_string(std::ranges::max(balance.blocks)),
                    format_ratio(imbalance(balance.blocks)),
                    format_time(std::ranges::max(balance.times_us)),
                    format_ratio(imbalance(balance.times_us))});
  }
  fmt::print("\n");
  print_table(rows);
}

// Says where layers are dense, and where they would be better if they were.
void print_dense_notes(std::span<const Outcome> outcomes) {
  constexpr double kNoise = 1.05;
  int wins = 0;
  int forgone = 0;
  bool energy = false;
  for (const auto& [request, job, result, chosen, dense_us] : outcomes) {
    if (!chosen.time_us) continue;
    energy |= chosen.energy.has_value();
    if (request.operation->is_dense(parse_name<Layout>(chosen.layout))) {
      ++wins;
    } else if (!request.rules.compact && dense_us &&
               chosen.cost() > kNoise * dense_winner(result.winners)->cost()) {
      ++forgone;
    }
  }
  if (wins > 0) {
    fmt::print(
        "\nDense is {} in {} of {} cases, so those layers hold the whole matrix. Larger "
        "blocks or a lower density would pay; --compact keeps them sparse.\n",
        energy ? "best" : "fastest", wins, outcomes.size());
  }
  if (forgone > 0) {
    fmt::print(
        "\nDense would be {} in {} of {} cases, but a sparse layout suits those layers' other "
        "batches. --layouts 2 lets a layer hold two.\n",
        energy ? "better" : "faster", forgone, outcomes.size());
  }
}

void print_as_table(const TuneReport& report, const Campaign& campaign) {
  const std::vector<Outcome> outcomes = outcomes_of(campaign);
  if (outcomes.empty()) return fmt::print("There is nothing to tune.\n");
  Table rows{{"layer", "shape", "block", "density", "batch", "kernel", "layout", "time us",
              "dense us", "dense by", "speed-up"}};
  const bool has_energy = std::ranges::any_of(
      outcomes, [](const Outcome& each) { return each.chosen.energy.has_value(); });
  if (has_energy) add_energy_titles(rows[0]);
  rows[0].emplace_back("status");
  for (const Outcome& each : outcomes) {
    const Winner& chosen = each.chosen;
    const std::vector<Mask> masks = each.request.operation->masks();
    const std::string count = masks.size() > 1 ? fmt::format("{} of ", masks.size()) : "";
    rows.push_back({label_of(each.job), count + to_string(masks[0].shape()),
                    to_string(masks[0].block()), format_share(mean_density(masks)),
                    std::to_string(each.job.problem.batch), chosen.family, chosen.layout,
                    format_time(chosen.time_us), format_time(each.dense_us), each.dense_family(),
                    format_speedup(chosen.time_us, each.dense_us)});
    if (has_energy) add_energy_cells(rows.back(), chosen.energy, dense_energy(each.result.winners));
    rows.back().emplace_back(each.status());
  }
  print_table(rows);
  print_balances(balances_of(report, campaign, outcomes));
  print_dense_notes(outcomes);
  const Target& target = campaign.target;
  fmt::print("\n{}: {} compiles and {} trials in {:.1f} s; the winners are in {}\n",
             target.device.empty() ? target.arch + ", unmeasured" : target.device,
             campaign.summary.compiles, campaign.summary.trials, report.seconds,
             shown(report.database));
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

Json describe(const TuneJob& job, const Key& key) {
  return {{"name", job.name},
          {"mask_hash", key.mask_hash},
          {"op", key.operation},
          {"parameters", parse_or_text(key.parameters)},
          {"batch", key.batch},
          {"device", key.device},
          {"processors", key.processors}};
}

void print_report(const TuneReport& report, bool json) {
  if (json) return print_as_json(report);
  for (const Campaign& campaign : report.campaigns) {
    if (&campaign != report.campaigns.data()) fmt::print("\n");
    print_as_table(report, campaign);
  }
}

}  // namespace maskforge::cli
