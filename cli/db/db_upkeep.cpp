// db verify, db merge and db prune.

#include <set>

#include "cli/db/db_common.h"
#include "cli/tune/tune_setup.h"
#include "tuner/audit.h"
#include "tuner/transfer.h"

namespace maskforge::cli {
namespace {

struct VerifyFlags : Command {
  DatabaseFlag database{*this};
  const bool& run = flag("--run", "Also run each winner, and check its result");
  DeviceFlag device{*this};
  const bool& json = json_flag();
};

void verify(const VerifyFlags& flags) {
  if (flags.device.spec && !flags.run) refuse("--device is where --run runs; add --run");
  const Database database(flags.database);
  std::optional<WorkerDevice> worker_device;
  if (flags.run) worker_device = open_worker_device(flags, flags.device.spec.value_or(""));
  const Audit found =
      database.store ? audit(*database.store, worker_device ? &*worker_device : nullptr) : Audit();
  // A check that could run nothing has shown nothing.
  const bool in_vain = flags.run && found.winners > 0 && found.ran == 0;
  if (flags.json) {
    print_json({{"database", database.path.string()},
                {"ok", found.faults.empty() && !in_vain},
                {"problems", found.problems},
                {"winners", found.winners},
                {"ran", found.ran},
                {"faults", found.faults}});
  } else {
    for (const std::string& fault : found.faults) fmt::print("{}\n", fault);
    fmt::print("{}: {} problems, {} whole winners{}, {} faults\n", shown(database.path),
               found.problems, found.winners,
               flags.run ? fmt::format(", of which {} ran", found.ran) : "", found.faults.size());
  }
  if (!found.faults.empty())
    fail("database {} is damaged: {}", shown(database.path), found.faults.front());
  if (in_vain)
    fail("no winner can run on {}: all are stale or for other devices",
         worker_device->device->spec());
}

struct MergeFlags : Command {
  const Words& sources =
      list("sources", "FILE", "The databases to take from", /*is_required=*/true);
  DatabaseFlag database{*this};
  const bool& json = json_flag();
};

// Null if it has no tables yet.
std::unique_ptr<Store> open_source(const std::filesystem::path& source) {
  if (source.empty()) refuse("a source takes a file's name, but got an empty one");
  std::unique_ptr<Store> store = Store::open_to_read(source);
  if (!store && !exists(source)) refuse("database {}: there is no such file", shown(source));
  return store;
}

void merge(const MergeFlags& flags) {
  const std::filesystem::path database = flags.database.parse();
  for (const std::string& source : flags.sources) open_source(source);  // before any change
  const std::unique_ptr<Store> to = Store::open_to_write(database);
  to->check_writable();
  Json sources = Json::array();
  std::vector<std::string> damage;
  for (const std::string& source : flags.sources) {
    const std::unique_ptr<Store> from = open_source(source);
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

struct PruneFlags : Command {
  DatabaseFlag database{*this};
  AllFilterFlags filter{{*this}};
  const bool& stale = flag("--stale", "Remove stale and damaged winners");
  const bool& unmeasured = flag("--unmeasured", "Remove unmeasured winners");
  const bool& trials = flag("--trials", "Remove trials");
  const bool& misses = flag("--misses", "Remove misses");
  const bool& dry_run = flag("--dry-run", "Only say what would go");
  const bool& json = json_flag();
};

void prune(const PruneFlags& flags) {
  const Filter filter = flags.filter.parse();
  const bool whole =
      flags.filter.given() && !(flags.stale || flags.unmeasured || flags.trials || flags.misses);
  Database database(flags.database);
  if (flags.stale) {
    // Plans now, so that `choose` neither plans nor reads while the file is locked.
    for (const Entry& entry : database.entries(filter)) database.is_stale(entry);
  }
  std::set<std::string> spared;
  const auto choose = [&](const Entry& entry, bool damaged) -> Store::Parts {
    // Layers with equal masks share their problems.
    Words others = entry.names;
    std::erase_if(others, [&](const std::string& name) { return filter.matches_name(name); });
    if (whole && !others.empty()) {
      spared.insert(others.begin(), others.end());
      return {.name = true};
    }
    const bool winners = whole || (flags.unmeasured && entry.key.device.empty()) ||
                         (flags.stale && (damaged || database.is_stale(entry)));
    return {winners, winners || flags.trials, whole || flags.misses};
  };
  const Store::Pruning pruning{filter, choose, generator_version(), flags.dry_run};
  const Counts removed =
      database.store ? Store::open_to_write(database.path)->prune(pruning) : Counts();
  if (flags.json) {
    return print_json({{"database", database.path.string()},
                       {"dry_run", flags.dry_run},
                       {"removed", describe(removed)},
                       {"kept_for", spared}});
  }
  fmt::print("{} from {}:\n", flags.dry_run ? "Would remove" : "Removed", shown(database.path));
  print_fields(describe(removed));
  if (!spared.empty()) {
    fmt::print("Problems that other layers share only lose the name, and stay for {}\n",
               printable(brief_names({spared.begin(), spared.end()})));
  }
}

}  // namespace

void add_db_upkeep_commands(const Command& group) {
  group.add("verify", "Check the file and every checksum", verify);
  group.add("merge", "Add other databases' records, and keep the best winners", merge);
  group.add("prune", "Remove what is unused, and all that the flags select", prune);
}

}  // namespace maskforge::cli
