#include <fmt/format.h>

#include "cache/store.h"
#include "cli/flags.h"
#include "cli/output.h"
#include "cli/tune_report.h"

namespace maskforge::cli {
namespace {

// Null for a file that has no tables yet.
std::unique_ptr<Store> open_existing(const DatabaseFlag& flag) {
  const std::filesystem::path path = flag.parse();
  std::unique_ptr<Store> store = Store::open_to_read(path);
  if (!store && flag.path && !std::filesystem::exists(path)) {
    refuse("database {}: there is no such file", printable(path.string()));
  }
  return store;
}

Json describe(const Entry& entry) {
  return {{"id", entry.id},
          {"names", entry.names},
          {"mask_hash", entry.key.mask_hash},
          {"rows", entry.shape.rows},
          {"cols", entry.shape.cols},
          {"block", to_json(entry.block)},
          {"blocks", entry.blocks},
          {"op", entry.key.operation},
          {"parameters", parse_or_text(entry.key.parameters)},
          {"arch", entry.key.arch},
          {"device", entry.key.device},
          {"processors", entry.key.processors},
          {"batch", entry.key.batch}};
}

Json describe(const Winner& winner) {
  return {{"family", winner.family},
          {"layout", winner.layout},
          {"config", parse_or_text(winner.config)},
          {"time_us", to_json(winner.time_us)},
          {"stale", winner.generator != generator_version()},
          {"effort", winner.effort},
          {"compiler", winner.compiler},
          {"tuned_at", winner.tuned_at}};
}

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

std::vector<std::string> first_cells(const Entry& entry) {
  return {std::to_string(entry.id),
          fmt::format("{}", fmt::join(entry.names, ",")),
          entry.key.mask_hash.substr(0, 8),
          to_string(entry.shape),
          to_string(entry.block),
          summarize(entry.key.parameters),
          entry.key.device,
          std::to_string(entry.key.batch)};
}

struct ListFlags {
  DatabaseFlag database;
  bool all_layouts = false;
  bool misses = false;
  bool json = false;
};

void list(const ListFlags& flags) {
  const std::unique_ptr<Store> store = open_existing(flags.database);
  Json items = Json::array();
  std::vector<std::vector<std::string>> rows{
      {"id", "layer", "mask", "shape", "block", "parameters", "device", "batch"}};
  const auto add = [&](const Entry& entry, const Json& fields,
                       std::initializer_list<std::string> cells) {
    items.emplace_back(describe(entry)).update(fields);
    auto& row = rows.emplace_back(first_cells(entry));
    row.insert(row.end(), cells);
  };
  if (flags.misses) {
    rows[0].emplace_back("requests");
  } else {
    rows[0].insert(rows[0].end(), {"kernel", "layout", "time us", "speed-up", ""});
  }
  for (const Entry& entry : store ? store->entries() : std::vector<Entry>()) {
    if (flags.misses) {
      if (entry.misses > 0)
        add(entry, {{"requests", entry.misses}}, {std::to_string(entry.misses)});
      continue;
    }
    const std::optional<double> dense_us = dense_time(entry.winners);
    for (const Winner& winner : entry.winners) {
      Json fields = describe(winner);
      fields["dense_us"] = to_json(dense_us);
      add(entry, fields,
          {winner.family, winner.layout, format_time(winner.time_us),
           format_speedup(winner.time_us, dense_us), fields["stale"] == true ? "stale" : ""});
      if (!flags.all_layouts) break;
    }
  }
  if (flags.json) return print_json(items);
  if (items.empty())
    return fmt::print("The database has no {}.\n", flags.misses ? "misses" : "winners");
  print_table(rows);
}

struct ShowFlags {
  std::string which;
  DatabaseFlag database;
  bool json = false;
};

// A name wins over an id, and an id over the start of a hash.
std::vector<Entry> select(const std::vector<Entry>& entries, const std::string& which) {
  constexpr std::size_t kShortestHash = 4;
  const std::array<std::function<bool(const Entry&)>, 3> tests{
      [&](const Entry& entry) { return std::ranges::count(entry.names, which) > 0; },
      [&](const Entry& entry) { return std::to_string(entry.id) == which; },
      [&](const Entry& entry) {
        return which.size() >= kShortestHash && entry.key.mask_hash.starts_with(which);
      }};
  for (const auto& test : tests) {
    std::vector<Entry> found;
    std::ranges::copy_if(entries, std::back_inserter(found), test);
    if (!found.empty()) return found;
  }
  refuse("the database has no layer name, id or mask hash {}; see 'maskforge db list'",
         excerpt(which));
}

void print_details(const Entry& entry, std::span<const Trial> trials) {
  print_fields(describe(entry));
  if (entry.misses > 0) fmt::print("missed {} times\n", entry.misses);
  for (const Winner& winner : entry.winners) {
    fmt::print("\nWinner in the layout {}\n", printable(winner.layout));
    print_fields(describe(winner));
  }
  std::vector<std::vector<std::string>> rows{{"time us", "status", "config", ""}};
  for (const Trial& trial : trials) {
    rows.push_back(
        {format_time(trial.time_us), name_of(trial.status), trial.config, trial.message});
  }
  fmt::print("\n{} trials\n", trials.size());
  if (!trials.empty()) print_table(rows);
  fmt::print("\n");
}

void show(const ShowFlags& flags) {
  const std::unique_ptr<Store> store = open_existing(flags.database);
  Json items = Json::array();
  for (const Entry& entry : select(store ? store->entries() : std::vector<Entry>(), flags.which)) {
    const std::vector<Trial> trials = store->trials(
        entry.key, entry.winners.empty() ? generator_version() : entry.winners.front().generator);
    if (!flags.json) print_details(entry, trials);
    Json& item = items.emplace_back(describe(entry));
    item["misses"] = entry.misses;
    item.update({{"winners", Json::array()}, {"trials", Json::array()}});
    for (const Winner& winner : entry.winners) item["winners"].push_back(describe(winner));
    for (const Trial& trial : trials) {
      item["trials"].push_back({{"config", parse_or_text(trial.config)},
                                {"status", name_of(trial.status)},
                                {"time_us", to_json(trial.time_us)},
                                {"message", trial.message}});
    }
  }
  if (flags.json) print_json(items);
}

void add_list(const Command& command) {
  auto& flags = command.on_run<ListFlags>(list);
  flags.database.add_to(command);
  command.flag("--all-layouts", flags.all_layouts,
               "Show each weight layout's winner, not just the fastest");
  command.flag("--misses", flags.misses, "Show what programs asked for and did not find");
  add_json_flag(command, flags.json);
}

void add_show(const Command& command) {
  auto& flags = command.on_run<ShowFlags>(show);
  command.required("which", "TEXT", flags.which,
                   "A layer's name, an id, or the start of a mask's hash");
  flags.database.add_to(command);
  add_json_flag(command, flags.json);
}

}  // namespace

void add_db_commands(const Command& root) {
  const Command group = root.group("db", "Inspect a database");
  add_list(group.command("list", "List the winners"));
  add_show(group.command("show", "Show a layer's winners and trials"));
}

}  // namespace maskforge::cli
