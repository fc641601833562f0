// What the `db` commands share.
#pragma once

#include "cli/flags.h"
#include "cli/output.h"
#include "tuner/criteria.h"

namespace maskforge::cli {

// Null for a file that has no tables yet, or for a default database that was never made.
std::unique_ptr<Store> open_existing(const DatabaseFlag& flag);

// Refuses an --output that cannot be written, that is the database `source`, or that would put text
// in the place of another database.
void check_output(const std::filesystem::path& output, const std::filesystem::path& source,
                  bool is_database);

struct FilterFlags {
  Text name;
  Text mask;
  Text device;
  Text op;

  // Leaves out --op for a command that has it already.
  void add_to(const Command& command, bool with_op = true);
  bool given() const { return name || mask || device || op; }
  Filter parse(const Environment& environment) const;
};

// Judges winners by this version and this machine's compilers. It loads each of those when it
// first needs it, and passes over one that is missing.
class Freshness {
 public:
  // `store` is where the winners come from, and may be null if there are none.
  Freshness(const Environment& environment, Store* store)
      : environment_(environment), store_(store) {}

  // Whether this version would run the winner's binaries. Another version's is planned again, once.
  bool is_current(const Key& key, const Winner& winner);

  std::optional<RetuneReason> staleness_of(const Key& key, const Winner& winner);
  bool is_stale(const Entry& entry);

 private:
  const Environment& environment_;
  Store* store_;
  std::map<Key, bool> revalidated_;
  std::map<bool, std::string> compilers_;  // by whether they are the CPU's
};

// As many as fit a table's cell, and a count of the rest.
std::string brief_names(const std::vector<std::string>& names);

Json describe(const Counts& counts);
Json describe(const Entry& entry);
Json describe(const Key& key, const Winner& winner, Freshness& freshness);
// Both in one object, as `db list` gives them.
Json describe(const Entry& entry, const Winner& winner, Freshness& freshness);

void add_db_view_commands(const Command& group, const Environment& environment);
void add_db_upkeep_commands(const Command& group, const Environment& environment);
void add_db_export_command(const Command& group, const Environment& environment);

}  // namespace maskforge::cli
