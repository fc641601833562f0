#include <unistd.h>

#include "cli/db/csv.h"
#include "cli/db/db_common.h"
#include "cli/tune/tune_inputs.h"
#include "tuner/transfer.h"

namespace maskforge::cli {
namespace {

namespace fs = std::filesystem;

enum class ExportFormat { json, csv, db };
constexpr std::string_view noun_of(ExportFormat /*any*/) { return "format"; }

struct ExportFlags : Command {
  InputFlags model{*this, "Only this model's winners; paths and flags are those of 'tune'"};
  DatabaseFlag database{*this};
  FilterFlags filter{*this};
  const Text& output =
      option("-o,--output", "FILE", "A .json, .csv or .db file; by default standard output");
  const Text& format =
      option("--format", "FORMAT",
             all_names<ExportFormat>() + "; by default as the output is named, else json");
  const bool& json = json_flag();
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
void check_nothing_lost(const fs::path& output, const Database& source) {
  const std::unique_ptr<Store> old = Store::open_to_read(output);
  if (!old) return;
  if (const Counts counts = old->counts(); counts.trials + counts.misses > 0)
    refuse("{} holds trials or misses, which would be lost; remove it, or use 'db merge'",
           shown(output));
  if (old->is_sealed()) return;
  for (const Entry& entry : old->entries()) {
    if (!source.store || source.store->winners(entry.key).empty()) {
      refuse("{} holds winners for {}, which would be lost; remove it, or use 'db merge'",
             shown(output), entry.key.text(entry.names));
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
          shown(database), excerpt(request.name));
    }
  }
  std::erase_if(entries, [&](const Entry& entry) { return !wanted.contains(entry.id); });
  return entries;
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
    fail("cannot write {}: {}", shown(output), system_error_text());
}

void leave_out_stale(std::vector<Entry>& entries, Database& database) {
  const auto stale = std::erase_if(entries, [&](const Entry& entry) {
    return std::ranges::any_of(entry.winners, [&](const Winner& winner) {
      return !database.is_current(entry.key, winner);
    });
  });
  if (stale == 0) return;
  fmt::print(stderr, "{} problems are left out, since another version made their winners\n", stale);
}

void export_winners(const ExportFlags& flags) {
  const ExportFormat format = format_of(flags);
  if (format == ExportFormat::db && !flags.output) refuse("a database needs --output");
  Filter filter = flags.filter.parse({});
  // With a model, --op describes its layers.
  InputFlags inputs = flags.model;
  if (!inputs.names_any()) filter.operation = inputs.layers.operation.take_op().value_or("");
  const Inputs model = inputs.load(InputFlags::Batches::optional);
  if (flags.output)
    check_output(*flags.output, inputs.layers.paths, flags.database.parse(),
                 format == ExportFormat::db);
  Database database(flags.database);
  if (format == ExportFormat::db) check_nothing_lost(*flags.output, database);

  std::vector<Entry> entries = database.tuned_entries(filter);
  if (format == ExportFormat::db) leave_out_stale(entries, database);
  if (inputs.names_any()) {
    entries = entries_of(model, std::move(entries), database.path);
  } else if (flags.model.batches) {
    const std::vector<i64> batches = parse_batches(*flags.model.batches);
    std::erase_if(entries, [&](const Entry& entry) {
      return std::ranges::count(batches, entry.key.batch) == 0;
    });
  }

  Json winners = Json::array();
  for (const Entry& entry : entries) {
    for (const Winner& winner : entry.winners) winners.push_back(describe(entry, winner, database));
  }
  if (format == ExportFormat::db) {
    if (entries.empty()) fail("{} has no such winners", shown(database.path));
    write_deployment(*database.store, entries, *flags.output);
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

void add_db_export_command(const Command& group) {
  group.add("export", "Write winners as JSON, as CSV, or as a database to deploy", export_winners);
}

}  // namespace maskforge::cli
