#include <fmt/format.h>
#include <unistd.h>

#include "cli/db/csv.h"
#include "cli/db/db_common.h"
#include "cli/tune/tune_inputs.h"
#include "io/matrix_file.h"
#include "tuner/transfer.h"

namespace maskforge {

enum class ExportFormat { json, csv, db };

template <>
struct Names<ExportFormat> {
  static constexpr std::string_view kWhat = "format";
  static constexpr std::array kNames{"json", "csv", "db"};
};

namespace cli {
namespace {

namespace fs = std::filesystem;

struct ExportFlags {
  InputFlags model;
  DatabaseFlag database;
  FilterFlags filter;
  Text output;
  Text format;
  bool json = false;
};

ExportFormat format_of(const ExportFlags& flags) {
  if (flags.format) return parse_name<ExportFormat>(*flags.format);
  if (!flags.output) return ExportFormat::json;
  const std::string extension = lower_case_extension(*flags.output);
  if (extension == ".json") return ExportFormat::json;
  if (extension == ".csv") return ExportFormat::csv;
  if (extension == ".db" || extension.starts_with(".sqlite")) return ExportFormat::db;
  refuse("the name {} gives no format; add --format {}", excerpt(*flags.output),
         all_names<ExportFormat>());
}

// A database replaces only an earlier export, or one of whose problems the source lacks none.
void check_export(const fs::path& output, ExportFormat format, const fs::path& source) {
  check_output(output, source, format == ExportFormat::db);
  if (format != ExportFormat::db) return;
  const std::string shown = printable(output.string());
  const std::unique_ptr<Store> old = Store::open_to_read(output);
  if (!old) return;
  if (const Counts counts = old->counts(); counts.trials + counts.misses > 0)
    refuse("{} holds trials or misses, which would be lost; remove it, or use 'db merge'", shown);
  if (old->is_sealed()) return;
  const std::unique_ptr<Store> from = Store::open_to_read(source);
  for (const Entry& entry : old->entries()) {
    if (!from || from->winners(entry.key).empty()) {
      refuse("{} holds winners for {}, which would be lost; remove it, or use 'db merge'", shown,
             entry.key.text(entry.names));
    }
  }
}

// The entries that the model's requests would find, on any device. Fails if one would find none.
std::vector<Entry> entries_of(const Inputs& model, std::vector<Entry> entries,
                              const fs::path& database) {
  std::multimap<std::string, const Entry*> by_mask;
  for (const Entry& entry : entries) by_mask.emplace(entry.key.mask_hash, &entry);
  // A bare pattern's type depends on the kind of device.
  const std::array<Target, 2> kinds{generic_target("sm_80"), generic_target("x86-64")};
  const std::array requests{model.requests_on(kinds[0]), model.requests_on(kinds[1])};
  std::set<i64> wanted;
  for (std::size_t i = 0; i < requests[0].size(); ++i) {
    const Request& request = requests[0][i];
    std::set<i64> found;
    for (std::size_t kind = 0; kind < kinds.size(); ++kind) {
      const Key key = Key::of({requests[kind][i].operation, 0}, kinds[kind]);
      for (auto [each, end] = by_mask.equal_range(key.mask_hash); each != end; ++each) {
        const Key& other = each->second->key;
        if (other.operation == key.operation && other.parameters == key.parameters &&
            Target{other.arch}.is_cpu() == kinds[kind].is_cpu() &&
            (request.batches.empty() || std::ranges::count(request.batches, other.batch) > 0)) {
          wanted.insert(each->second->id);
          found.insert(other.batch);
        }
      }
    }
    if (found.size() < std::max<std::size_t>(1, request.batches.size())) {
      fail(
          "{} lacks winners for the layer {}; give the flags that it was tuned with, and see "
          "'maskforge tune --check'",
          printable(database.string()), excerpt(request.name));
    }
  }
  std::erase_if(entries, [&](const Entry& entry) { return !wanted.contains(entry.id); });
  return entries;
}

std::string csv_cell(const Json& value) {
  if (value.is_null()) return "";
  if (value.is_string()) return csv_text(value.get<std::string>());
  return value.is_primitive() ? value.dump() : csv_text(one_line(value));
}

// A row for each name. Names come first, where their quotes hold whatever the separator is taken
// to be.
std::string csv_of(const Json& winners) {
  constexpr std::array kColumns{"id",         "mask_hash", "rows",       "cols",   "block",
                                "blocks",     "op",        "parameters", "arch",   "device",
                                "processors", "batch",     "family",     "layout", "config",
                                "time_us",    "dense_us",  "measured",   "stale",  "effort",
                                "compiler",   "tuned_at"};
  std::string text = fmt::format("name,{}\r\n", fmt::join(kColumns, ","));
  for (Json winner : winners) {
    winner["block"] = to_string(Shape{winner["block"][0], winner["block"][1]});
    std::string cells;
    for (const char* column : kColumns) cells += "," + csv_cell(winner[column]);
    if (winner["names"].empty()) winner["names"].push_back("");
    for (const Json& name : winner["names"])
      text += csv_name(name.get<std::string>()) + cells + "\r\n";
  }
  return text;
}

// Removes a file that was not finished.
struct Draft {
  explicit Draft(const fs::path& final)
      : path(final.parent_path() / fmt::format(".maskforge-{}.part", ::getpid())) {
    discard();
  }
  Draft(const Draft&) = delete;
  Draft& operator=(const Draft&) = delete;
  ~Draft() { discard(); }

  void discard() const {
    for (const char* suffix : {"", "-journal"}) ::unlink((path.string() + suffix).c_str());
  }

  fs::path path;
};

// The output appears whole or not at all.
void write_deployment(Store& from, std::span<const Entry> entries, const fs::path& output) {
  std::vector<Key> keys;
  for (const Entry& entry : entries) keys.push_back(entry.key);
  const fs::path final = fs::weakly_canonical(fs::absolute(output));
  const Draft draft(final);
  const Transfer done = transfer(from, keys, *Store::open_to_write(draft.path), [](Record& record) {
    record.trials.clear();
    record.miss.reset();
  });
  if (!done.damage.empty()) fail("{}; 'maskforge tune --stale' renews it", done.damage.front());
  Store::open_to_write(draft.path)->seal();
  // The journal of a file that is gone would be played back into this one.
  if (!fs::exists(final)) ::unlink((final.string() + "-journal").c_str());
  if (::rename(draft.path.c_str(), final.c_str()) != 0)
    fail("cannot write {}: {}", printable(output.string()), system_error_text());
}

void leave_out_stale(std::vector<Entry>& entries, Freshness& freshness) {
  const auto stale = std::erase_if(entries, [&](const Entry& entry) {
    return std::ranges::any_of(entry.winners, [&](const Winner& winner) {
      return !freshness.is_current(entry.key, winner);
    });
  });
  if (stale == 0) return;
  fmt::print(stderr, "{} problems are left out, since another version made their winners\n", stale);
}

void export_winners(const ExportFlags& flags, const Environment& environment) {
  const ExportFormat format = format_of(flags);
  if (format == ExportFormat::db && !flags.output) refuse("a database needs --output");
  Filter filter = flags.filter.parse(environment);
  // With a model, --op describes its layers.
  InputFlags inputs = flags.model;
  if (!inputs.names_any()) filter.operation = inputs.layers.operation.take_op().value_or("");
  const Inputs model = inputs.load(InputFlags::Batches::optional);
  const fs::path database = flags.database.parse();
  if (flags.output) check_export(*flags.output, format, database);
  for (const std::string& path : inputs.layers.paths) {
    const std::optional<FileId> input = FileId::of(Source(path).file);
    if (flags.output && input && input == FileId::of(*flags.output))
      refuse("--output would overwrite the input {}; name another file", printable(path));
  }
  const std::unique_ptr<Store> store = open_existing(flags.database);

  std::vector<Entry> entries = store ? store->entries(filter) : std::vector<Entry>();
  std::erase_if(entries, [](const Entry& entry) { return entry.winners.empty(); });
  Freshness freshness(environment, store.get());
  if (format == ExportFormat::db) leave_out_stale(entries, freshness);
  if (inputs.names_any()) {
    entries = entries_of(model, std::move(entries), database);
  } else if (flags.model.batches) {
    const std::vector<i64> batches = parse_batches(*flags.model.batches);
    std::erase_if(entries, [&](const Entry& entry) {
      return std::ranges::count(batches, entry.key.batch) == 0;
    });
  }

  Json winners = Json::array();
  for (const Entry& entry : entries) {
    for (const Winner& winner : entry.winners)
      winners.push_back(describe(entry, winner, freshness));
  }
  if (format == ExportFormat::db) {
    if (entries.empty()) fail("{} has no such winners", printable(database.string()));
    write_deployment(*store, entries, *flags.output);
  } else {
    const std::string text = format == ExportFormat::csv ? csv_of(winners) : json_text(winners);
    if (!flags.output) return fmt::print("{}", text);
    write_file(*flags.output, bytes_of(text));
  }
  if (!fs::is_regular_file(*flags.output)) return;  // such as /dev/stdout
  print_result({{"output", *flags.output},
                {"format", name_of(format)},
                {"problems", entries.size()},
                {"winners", winners.size()},
                {"bytes", fs::file_size(*flags.output)}},
               flags.json);
}

}  // namespace

void add_db_export_command(const Command& group, const Environment& environment) {
  const Command command =
      group.command("export", "Write winners as JSON, as CSV, or as a database to deploy");
  auto& flags = command.on_run<ExportFlags>(export_winners, environment);
  flags.model.add_to(command, "Only this model's winners; paths and flags are those of 'tune'");
  flags.database.add_to(command);
  flags.filter.add_to(command, false);
  command.option("-o,--output", "FILE", flags.output,
                 "A .json, .csv or .db file; by default standard output");
  command.option("--format", "FORMAT", flags.format,
                 all_names<ExportFormat>() + "; by default as the output is named, else json");
  add_json_flag(command, flags.json);
}

}  // namespace cli
}  // namespace maskforge
