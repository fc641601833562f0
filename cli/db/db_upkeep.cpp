// db verify, db merge and db prune.

#include <set>

#include "cli/db/db_common.h"
#include "cli/tune/tune_setup.h"
#include "tuner/audit.h"
#include "tuner/transfer.h"

namespace maskforge::cli {
namespace {

struct VerifyFlags {
  DatabaseFlag database;
  Text device;
  bool run = false;
  bool json = false;
};

void verify(const VerifyFlags& flags, const Environment& environment) {
  if (flags.device && !flags.run) refuse("--device is where --run runs; add --run");
  const std::unique_ptr<Store> store = open_existing(flags.database);
  std::optional<WorkerDevice> worker_device;
  if (flags.run) worker_device = open_worker_device(environment, flags.device.value_or(""));
  const Audit found = store ? audit(*store, worker_device ? &*worker_device : nullptr) : Audit();
  const std::string database = flags.database.parse();
  // A check that could run nothing has shown nothing.
  const bool in_vain = flags.run && found.winners > 0 && found.ran == 0;
  if (flags.json) {
    print_json({{"database", database},
                {"ok", found.faults.empty() && !in_vain},
                {"problems", found.problems},
                {"winners", found.winners},
                {"ran", found.ran},
                {"faults", found.faults}});
  } else {
    for (const std::string& fault : found.faults) fmt::print("{}\n", fault);
    fmt::print("{}: {} problems, {} whole winners{}, {} faults\n", printable(database),
               found.problems, found.winners,
               flags.run ? fmt::format(", of which {} ran", found.ran) : "", found.faults.size());
  }
  if (!found.faults.empty())
    fail("database {} is damaged: {}", printable(database), found.faults.front());
  if (in_vain)
    fail("no winner can run on {}: all are stale or for other devices",
         worker_device->device->spec());
}

struct MergeFlags {
  std::vector<std::string> sources;
  DatabaseFlag database;
  bool json = false;
};

void merge(const MergeFlags& flags) {
  const std::filesystem::path database = flags.database.parse();
  for (const std::string& source : flags.sources) open_existing({source});  // before any change
  const std::unique_ptr<Store> to = Store::open_to_write(database);
  to->check_writable();
  Json sources = Json::array();
  std::vector<std::string> damage;
  for (const std::string& source : flags.sources) {
    const std::unique_ptr<Store> from = open_existing({source});
    Transfer done;
    try {
      if (from && FileId::of(source) != FileId::of(database))
        done = transfer(*from, from->keys(), *to);
    } catch (const InputError& error) {
      fail("{}", error.what());  // status 2 would promise that nothing has changed
    }
    sources.push_back({{"source", source},
                       {"problems", done.problems},
                       {"improved", done.improved},
                       {"left_out", done.damage}});
    if (!flags.json) {
      fmt::print("{}: {} problems, {} with new or better winners\n", printable(source),
                 done.problems, done.improved);
      for (const std::string& fault : done.damage) fmt::print("  left out {}\n", fault);
      std::fflush(stdout);
    }
    for (const std::string& fault : done.damage) damage.push_back(printable(source) + ": " + fault);
  }
  if (flags.json) print_json({{"database", database.string()}, {"sources", sources}});
  if (!damage.empty())
    fail("all was merged but {} damaged records; the first is in {}", damage.size(), damage[0]);
}

struct PruneFlags {
  DatabaseFlag database;
  FilterFlags filter;
  bool stale = false;
  bool unmeasured = false;
  bool trials = false;
  bool misses = false;
  bool dry_run = false;
  bool json = false;
};

void prune(const PruneFlags& flags, const Environment& environment) {
  const Filter filter = flags.filter.parse(environment);
  const bool whole =
      flags.filter.given() && !(flags.stale || flags.unmeasured || flags.trials || flags.misses);
  const std::unique_ptr<Store> store = open_existing(flags.database);
  Freshness freshness(environment, store.get());
  if (store && flags.stale) {
    // Plans now, so that `choose` neither plans nor reads while the file is locked.
    for (const Entry& entry : store->entries(filter)) freshness.is_stale(entry);
  }
  std::set<std::string> spared;
  const auto choose = [&](const Entry& entry, bool damaged,
                          std::span<const std::string> other_names) -> Store::Parts {
    // Layers with equal masks share their problems.
    if (whole && !other_names.empty()) {
      spared.insert(other_names.begin(), other_names.end());
      return {.name = true};
    }
    const bool winners = whole || (flags.unmeasured && entry.key.device.empty()) ||
                         (flags.stale && (damaged || freshness.is_stale(entry)));
    return {winners, winners || flags.trials, whole || flags.misses};
  };
  const std::filesystem::path database = flags.database.parse();
  Counts removed;
  if (store) {
    removed =
        Store::open_to_write(database)->prune({filter, choose, generator_version(), flags.dry_run});
  }
  if (flags.json) {
    return print_json({{"database", database.string()},
                       {"dry_run", flags.dry_run},
                       {"removed", describe(removed)},
                       {"kept_for", spared}});
  }
  fmt::print("{} from {}:\n", flags.dry_run ? "Would remove" : "Removed",
             printable(database.string()));
  print_fields(describe(removed));
  if (!spared.empty()) {
    fmt::print("Problems that other layers share only lose the name, and stay for {}\n",
               printable(brief_names({spared.begin(), spared.end()})));
  }
}

void add_verify(const Command& command, const Environment& environment) {
  auto& flags = command.on_run<VerifyFlags>(verify, environment);
  flags.database.add_to(command);
  command.flag("--run", flags.run, "Also run each winner, and check its result");
  add_device_flag(command, flags.device);
  add_json_flag(command, flags.json);
}

void add_merge(const Command& command) {
  auto& flags = command.on_run<MergeFlags>(merge);
  command.required("sources", "FILE", flags.sources, "The databases to take from");
  flags.database.add_to(command);
  add_json_flag(command, flags.json);
}

void add_prune(const Command& command, const Environment& environment) {
  auto& flags = command.on_run<PruneFlags>(prune, environment);
  flags.database.add_to(command);
  flags.filter.add_to(command);
  command.flag("--stale", flags.stale, "Remove stale and damaged winners");
  command.flag("--unmeasured", flags.unmeasured, "Remove unmeasured winners");
  command.flag("--trials", flags.trials, "Remove trials");
  command.flag("--misses", flags.misses, "Remove misses");
  command.flag("--dry-run", flags.dry_run, "Only say what would go");
  add_json_flag(command, flags.json);
}

}  // namespace

void add_db_upkeep_commands(const Command& group, const Environment& environment) {
  add_verify(group.command("verify", "Check the file and every checksum"), environment);
  add_merge(group.command("merge", "Add other databases' records, and keep the best winners"));
  add_prune(group.command("prune", "Remove what is unused, and all that the flags select"),
            environment);
}

}  // namespace maskforge::cli
