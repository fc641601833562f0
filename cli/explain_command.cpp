#include "cli/layers.h"
#include "cli/output.h"
#include "runtime/engine/layout_choice.h"
#include "tuner/criteria.h"

namespace maskforge::cli {
namespace {

struct ExplainFlags : Command {
  ProblemFlags problem{*this, {"passes", "layouts"}};
  DatabaseFlag database{*this};
  DeviceFlag device{*this};
  const Text& arch =
      option("--arch", "ARCH", "Explain the best guess for a device that is not present");
  const bool& json = json_flag();
};

struct Choice {
  const Candidate* candidate = nullptr;
  std::optional<double> time_us;
  std::optional<double> dense_us;
  std::optional<Energy> energy;
  std::optional<Energy> dense_energy;
};

// The best winner that is still a candidate, else the best guess.
Choice choose(const Operation& operation, std::span<const Candidate> candidates,
              std::span<const Winner> winners, const LayoutRules& rules) {
  const auto allowed = [&](const Candidate& each) {
    return rules.allows(operation, each.config.layout);
  };
  Choice choice{.candidate = &*std::ranges::find_if(candidates, allowed),
                .dense_us = dense_time(winners),
                .dense_energy = dense_energy(winners)};
  for (const Winner& winner : winners) {
    const auto found =
        std::ranges::find(candidates, Config::parse(winner.config), &Candidate::config);
    if (!choice.time_us && winner.time_us && found != candidates.end() && allowed(*found)) {
      choice.candidate = &*found;
      choice.time_us = winner.time_us;
      choice.energy = winner.energy;
    }
  }
  return choice;
}

double rounded(double value) { return std::round(value * 100) / 100; }

struct Limit {
  std::string name;
  double us;
  std::string meaning;
};

std::vector<Limit> known_limits(const Limits& limits) {
  std::vector<Limit> all{
      {"memory", limits.memory_us, "moving each operand once; fewer stored values would help"},
      {"l2", limits.l2_us, "fetching inputs again for other rows; larger blocks would help"},
      {"shared", limits.shared_us, "feeding the arithmetic on chip; higher blocks would help"},
      {"arithmetic", limits.arithmetic_us, "the products themselves; a lower density would help"},
      {"latency", limits.latency_us,
       "the launch and the longest row; chained launches would help"}};
  std::erase_if(all, [](const Limit& limit) { return limit.us <= 0; });
  std::ranges::stable_sort(all, std::greater(), &Limit::us);
  return all;
}

Json describe(const Problem& problem, const Target& target, const Choice& choice) {
  const auto& [config, estimate_us, universal, limits] = *choice.candidate;
  const double flop = problem.operation->flop(problem.batch);
  const double bytes = problem.operation->bytes(problem.batch);
  const double us = choice.time_us.value_or(estimate_us);
  return {{"device", target.device.empty() ? target.arch : target.device},
          {"batch", problem.batch},
          {"origin", choice.time_us ? "tuned" : "heuristic"},
          {"family", config.family},
          {"layout", name_of(config.layout)},
          {"config", parse_or_text(config.to_json())},
          {"time_us", choice.time_us ? Json(rounded(us)) : Json()},
          {"estimate_us", rounded(estimate_us)},
          {"dense_us", choice.dense_us ? Json(rounded(*choice.dense_us)) : Json()},
          {"flop", std::llround(flop)},
          {"least_bytes", std::llround(bytes)},
          {"l2_bytes", limits.l2_bytes > 0 ? Json(std::llround(limits.l2_bytes)) : Json()},
          {"flop_per_byte", rounded(flop / bytes)},
          {"tflop_per_s", rounded(flop / us / 1e6)},
          {"gbyte_per_s", rounded(bytes / us / 1e3)}};
}

void explain(const ExplainFlags& flags) {
  if (flags.arch && flags.device.spec) refuse("give either --arch or --device");
  const i64 batch = parse_batch("explain", flags.problem.batch);
  const Layer layer = flags.problem.load();
  const auto store = Store::open_to_read(flags.database.parse());
  const Target target = flags.arch ? generic_target(*flags.arch) : flags.device.open()->target();
  const Problem problem = layer.first_problem_on(target, batch);
  const std::vector<Candidate> candidates = required_candidates(problem, target);
  const Choice choice =
      choose(*problem.operation, candidates,
             store ? store->winners(Key::of(problem, target)) : std::vector<Winner>(),
             {.compact = layer.settings.compact});

  Json result = describe(problem, target, choice);
  add_energy(result, choice.energy, choice.dense_energy);
  const std::vector<Limit> limits = known_limits(choice.candidate->limits);
  result["limited_by"] = limits.empty() ? Json() : Json(limits.front().name);
  if (flags.json) {
    result["limits_us"] = Json::object();
    for (const Limit& limit : limits) result["limits_us"][limit.name] = rounded(limit.us);
    return print_json(result);
  }
  print_fields(result);
  if (limits.empty()) return;
  Table rows{{"limit", "us", "what it is"}};
  for (const Limit& limit : limits)
    rows.push_back({limit.name, format_time(limit.us), limit.meaning});
  fmt::print("\nThe estimated time if each limit were the only one:\n");
  print_table(rows);
}

}  // namespace

void add_explain_command(const Command& root) {
  root.add("explain", "Show a layer's kernel, its traffic and what limits it", explain);
}

}  // namespace maskforge::cli
