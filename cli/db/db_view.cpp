// db list, db show and db stats.

#include <fmt/format.h>

#include "cache/schema.h"
#include "cli/db/db_common.h"
#include "runtime/engine/stored_winner.h"

namespace maskforge::cli {
namespace {

// {"bias":true,"dtype":"f16"} as "bias f16".
std::string summarize(const std::string& parameters) {
  const Json fields = parse_or_text(parameters);
  std::vector<std::string> words;
  for (const auto& field : fields.items()) {
    const Json& value = field.value();
    words.push_back(value.is_string() ? value.get<std::string>()
                    : value == true   ? field.key()
                                      : field.key() + "=" + value.dump());
  }
  return fmt::format("{}", fmt::join(words, " "));
}

std::vector<std::string> first_cells(const Entry& entry,
                                     std::map<std::string, std::string>& summaries) {
  std::string& summary = summaries[entry.key.parameters];
  if (summary.empty()) summary = summarize(entry.key.parameters);
  return {std::to_string(entry.id),
          brief_names(entry.names),
          entry.key.mask_hash.substr(0, 8),
          to_string(entry.shape),
          to_string(entry.block),
          entry.key.operation,
          summary,
          entry.key.device.empty() ? "any " + entry.key.arch : entry.key.device,
          std::to_string(entry.key.batch)};
}

std::string remark_on(const Winner& winner, std::optional<RetuneReason> staleness) {
  const std::string stale = staleness ? fmt::format("stale ({})", name_of(*staleness)) : "";
  return winner.time_us ? stale : "unmeasured " + stale;
}

struct ListFlags : Command {
  DatabaseFlag database{*this};
  AllFilterFlags filter{{*this}};
  const bool& stale = flag("--stale", "Only what another compiler or version made");
  const bool& all_layouts =
      flag("--all-layouts", "Show each weight layout's winner, not just the best");
  const bool& misses = flag("--misses", "Show what programs asked for and did not find");
  const bool& json = json_flag();
};

void list(const ListFlags& flags) {
  const Filter filter = flags.filter.parse();
  Database database(flags.database);
  std::vector<Entry> entries = database.entries(filter);
  std::erase_if(entries, [&](const Entry& entry) {
    return (flags.misses ? entry.misses == 0 : entry.winners.empty()) ||
           (flags.stale && !database.is_stale(entry));
  });
  Json items = Json::array();
  std::map<std::string, std::string> summaries;  // of parameters, which few problems differ in
  Table rows{{"id", "layer", "mask", "shape", "block", "op", "parameters", "device", "batch"}};
  if (flags.misses) {
    std::ranges::stable_sort(entries, std::greater(), &Entry::misses);
    rows[0].emplace_back("requests");
    for (const Entry& entry : entries) {
      items.emplace_back(describe(entry))["requests"] = entry.misses;
      rows.emplace_back(first_cells(entry, summaries)).push_back(std::to_string(entry.misses));
    }
  } else {
    rows[0].insert(rows[0].end(), {"kernel", "layout", "time us", "speed-up"});
    const bool has_energy = std::ranges::any_of(entries, &Key::is_for_energy, &Entry::key);
    if (has_energy) add_energy_titles(rows[0]);
    rows[0].emplace_back();
    for (const Entry& entry : entries) {
      for (const Winner& winner : entry.winners) {
        if (flags.json) {
          items.push_back(describe(entry, winner, database));
        } else {
          auto& row = rows.emplace_back(first_cells(entry, summaries));
          row.insert(row.end(), {winner.family, winner.layout, format_time(winner.time_us),
                                 format_speedup(winner.time_us, dense_time(entry.winners))});
          if (has_energy) add_energy_cells(row, winner.energy, dense_energy(entry.winners));
          row.push_back(remark_on(winner, database.staleness_of(entry.key, winner)));
        }
        if (!flags.all_layouts) break;
      }
    }
  }
  if (flags.json) return print_json(items);
  if (!entries.empty()) return print_table(rows);
  fmt::print("The database has no {}{}.\n", flags.filter.given() || flags.stale ? "such " : "",
             flags.misses ? "misses" : "winners");
}

struct ShowFlags : Command {
  const std::string& which =
      required("which", "TEXT", "A layer's name, an id, or the start of a mask's hash");
  DatabaseFlag database{*this};
  const bool& source = flag("--source", "Print only the source");
  const bool& json = json_flag();
};

// A name wins over an id, an id over the start of a hash, and that over a pattern.
std::vector<Entry> select(const Database& database, const std::string& which) {
  constexpr std::size_t kShortestHash = 4;
  auto matching = which.empty() ? std::vector<Entry>() : database.entries({.name = which});
  std::vector<Entry> found = matching;
  std::erase_if(found,
                [&](const Entry& each) { return std::ranges::count(each.names, which) == 0; });
  const auto id = number_in<i64>(which, 1, INT64_MAX);
  if (found.empty() && id && std::to_string(*id) == which) found = database.entries({.id = *id});
  if (found.empty() && which.size() >= kShortestHash) found = database.entries({.mask = which});
  if (!found.empty()) return found;
  if (!matching.empty()) return matching;
  refuse("the database has no layer name, id or mask hash {}; see 'maskforge db list'",
         excerpt(which));
}

// Sources are not stored, since equal inputs give the same one. Empty if the winner only calls a
// library, or if this version would not give the source that it was compiled from.
std::string source_of(const Record& record, const Winner& winner) {
  if (retune_reason(record, {})) return "";
  const Plan plan = make_plan(problem_of(record), target_of(record.key, winner),
                              Config::from_json(winner.config), Binding::baked);
  std::string source;
  for (const KernelLaunch* kernel : plan.kernels()) source += kernel->source;
  return source;
}

// Of the best winner that has one.
void print_source(const Entry& entry, const Record& record) {
  const std::string_view comment = Target{entry.key.arch}.is_cpu() ? ";" : "//";
  for (const Winner& winner : entry.winners) {
    const std::string source = source_of(record, winner);
    if (source.empty()) continue;
    return fmt::print("{0} id {1}: {2}\n{0} {3}\n{4}\n", comment, entry.id, entry.key.text(),
                      printable(winner.config), source);
  }
  fmt::print("{} id {} has no source: {}\n", comment, entry.id,
             entry.winners.empty() ? "it is not tuned" : "it is stale or damaged");
}

void print_details(const Entry& entry, const Record& record, Database& database) {
  print_fields(describe(entry));
  if (entry.misses > 0) fmt::print("missed {} times\n", entry.misses);
  if (!record.damage.empty()) fmt::print("damaged: {}\n", record.damage);
  for (const Winner& winner : entry.winners) {
    fmt::print("\nWinner in the layout {}\n", printable(winner.layout));
    print_fields(describe_winner(entry, winner, database));
  }
  Table rows{{"time us", "status", "config", ""}};
  for (const Trial& trial : record.trials) {
    rows.push_back({format_time(trial.time_us), name_of(trial.status), trial.config,
                    (trial.generator == generator_version() ? "" : "(stale) ") + trial.message});
  }
  fmt::print("\n{} trials\n", record.trials.size());
  if (!record.trials.empty()) print_table(rows);
  fmt::print("\n");
}

Json details_of(const Entry& entry, const Record& record, Database& database) {
  Json item = describe(entry);
  item.update({{"misses", entry.misses},
               {"damage", text_or_null(record.damage)},
               {"winners", Json::array()},
               {"trials", Json::array()}});
  for (const Winner& winner : entry.winners) {
    item["winners"].emplace_back(describe_winner(entry, winner, database))["source"] =
        text_or_null(source_of(record, winner));
  }
  for (const Trial& trial : record.trials) {
    item["trials"].push_back({{"config", parse_or_text(trial.config)},
                              {"status", name_of(trial.status)},
                              {"time_us", to_json(trial.time_us)},
                              {"message", trial.message},
                              {"stale", trial.generator != generator_version()}});
  }
  return item;
}

void show(const ShowFlags& flags) {
  Database database(flags.database);
  Json items = Json::array();
  for (const Entry& entry : select(database, flags.which)) {
    const Record record = revalidated_record(*database.store, entry.key);
    if (flags.json) {
      items.push_back(details_of(entry, record, database));
      continue;
    }
    if (!flags.source) print_details(entry, record, database);
    print_source(entry, record);
  }
  if (flags.json) print_json(items);
}

struct StatsFlags : Command {
  DatabaseFlag database{*this};
  const bool& json = json_flag();
};

// Of problems, but for `requests`.
struct Tally {
  i64 tuned = 0;
  i64 unmeasured = 0;
  i64 stale = 0;
  i64 misses = 0;
  i64 requests = 0;

  void add(const Entry& entry, bool is_stale) {
    if (!entry.winners.empty()) ++(entry.winners[0].time_us ? tuned : unmeasured);
    stale += is_stale ? 1 : 0;
    misses += entry.misses > 0 ? 1 : 0;
    requests += entry.misses;
  }

  Json json() const {
    return {{"tuned", tuned},
            {"unmeasured", unmeasured},
            {"stale", stale},
            {"misses", misses},
            {"requests", requests}};
  }
};

void stats(const StatsFlags& flags) {
  Database database(flags.database);
  Tally total;
  std::map<Key, Tally> by_device;
  for (const Entry& entry : database.entries()) {
    const Key& key = entry.key;
    const Key device{.arch = key.arch, .device = key.device, .processors = key.processors};
    for (Tally* tally : {&total, &by_device[device]}) tally->add(entry, database.is_stale(entry));
  }
  Json result{{"database", database.path.string()},
              {"bytes", database.store ? file_size(database.path) : 0},
              {"version", kSchemaVersion}};
  result.update(describe(database.store ? database.store->counts() : Counts()));
  result.update(total.json());
  Json devices = Json::array();
  Table rows{{"device", "tuned", "unmeasured", "stale", "misses", "requests"}};
  for (const auto& [key, tally] : by_device) {
    const Json numbers = tally.json();
    devices.push_back({{"arch", key.arch}, {"device", key.device}, {"processors", key.processors}});
    devices.back().update(numbers);
    rows.push_back({key.device_text()});
    for (const Json& number : numbers) rows.back().push_back(number.dump());
  }
  if (flags.json) result["devices"] = devices;
  print_result(result, flags.json);
  if (flags.json || by_device.empty()) return;
  fmt::print("\n");
  print_table(rows);
}

}  // namespace

void add_db_view_commands(const Command& group) {
  group.add("list", "List the winners", list);
  group.add("show", "Show a layer's winners, trials and source", show);
  group.add("stats", "Count what a database holds", stats);
}

}  // namespace maskforge::cli
