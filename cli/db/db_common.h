// What the `db` commands share.
#pragma once

#include "cli/flags.h"
#include "cli/output.h"
#include "tuner/criteria.h"

namespace maskforge::cli {

struct FilterFlags : Command {
  const Text& name = option("--name,--layer", "NAME", "Only this layer; * and ? are wildcards");
  const Text& mask = option("--mask", "HASH", "Only masks whose hash starts so");
  const Text& device =
      option("--device", "DEVICE",
             "Only this device: words of its name, an architecture, cpu, cuda or cuda:N");

  Filter parse(const Text& op) const;
};

// With --op, which `db export` has already.
struct AllFilterFlags : FilterFlags {
  const Text& op =
      option("--op", "NAME", "Only this operation, or those with this parameter, such as gated");

  bool given() const { return name || mask || device || op; }
  Filter parse() const { return FilterFlags::parse(op); }
};

// A database that a command reads. It judges winners by this version and this machine's compilers,
// each of which it loads when it first needs it. One that is missing is passed over.
class Database {
 public:
  // Refuses a named file that does not exist. The default one may never have been made.
  explicit Database(const DatabaseFlag& flag);

  std::vector<Entry> entries(const Filter& filter = {}) const {
    return store ? store->entries(filter) : std::vector<Entry>();
  }
  // Only those that have a winner.
  std::vector<Entry> tuned_entries(const Filter& filter) const;

  // Whether this version would run the winner's binaries. Another version's is planned again, once.
  bool is_current(const Key& key, const Winner& winner);
  std::optional<RetuneReason> staleness_of(const Key& key, const Winner& winner);
  bool is_stale(const Entry& entry);

  const std::filesystem::path path;
  const std::unique_ptr<Store> store;  // null if there are no tables yet

 private:
  const Environment& environment_;
  std::map<Key, bool> revalidated_;
  std::map<bool, std::string> compilers_;  // by whether they are the CPU's
};

// As many as fit a table's cell, and a count of the rest.
std::string brief_names(const std::vector<std::string>& names);

Json describe(const Counts& counts);
Json describe(const Entry& entry);
Json describe_winner(const Entry& entry, const Winner& winner, Database& database);
// Both in one object, as `db list` gives them.
Json describe(const Entry& entry, const Winner& winner, Database& database);

void add_db_view_commands(const Command& group);
void add_db_upkeep_commands(const Command& group);
void add_db_export_command(const Command& group);

}  // namespace maskforge::cli
