#include <set>

#include "cache/rows.h"

namespace maskforge {
namespace {

using Kind = sql::Transaction::Kind;

Counts read_counts(sql::Connection& connection) {
  const auto count = [&](std::string_view table) {
    return connection.integer(fmt::format("SELECT count(*) FROM {}", table));
  };
  return {count("masks"),
          count("problems"),
          count("winners"),
          count("trials"),
          count("misses"),
          count("binaries"),
          connection.integer("SELECT sum(length(code)) FROM binaries")};
}

std::set<std::string> binary_keys(sql::Connection& connection) {
  std::set<std::string> keys;
  for (sql::Rows row = connection.query("SELECT key FROM binaries"); row.next();) {
    keys.insert(row.text(0));
  }
  return keys;
}

void delete_unused(sql::Connection& connection, const std::string& generator) {
  connection.run(
      "DELETE FROM trials WHERE generator != ? AND generator NOT IN "
      "(SELECT generator FROM winners WHERE problem = trials.problem)",
      generator);
  connection.run_script(R"sql(
    DELETE FROM problems WHERE NOT EXISTS (SELECT 1 FROM winners WHERE problem = id) AND
                               NOT EXISTS (SELECT 1 FROM trials WHERE problem = id) AND
                               NOT EXISTS (SELECT 1 FROM misses WHERE problem = id);
    DELETE FROM winners WHERE problem NOT IN (SELECT id FROM problems);
    DELETE FROM trials WHERE problem NOT IN (SELECT id FROM problems);
    DELETE FROM misses WHERE problem NOT IN (SELECT id FROM problems);
    DELETE FROM names WHERE problem NOT IN (SELECT id FROM problems);
    DELETE FROM problem_masks WHERE problem NOT IN (SELECT id FROM problems);
    DELETE FROM masks WHERE NOT EXISTS (SELECT 1 FROM problem_masks WHERE mask = hash);
  )sql");
  std::set<std::string> unused = binary_keys(connection);
  for (sql::Rows row = connection.query("SELECT binaries FROM winners"); row.next();) {
    for (const std::string& key : split_keys(row.text(0))) unused.erase(key);
  }
  for (const std::string& key : unused) connection.run("DELETE FROM binaries WHERE key = ?", key);
}

}  // namespace

Counts Store::counts() {
  const std::scoped_lock lock(mutex_);
  const sql::Transaction snapshot(connection_, Kind::read);
  return read_counts(connection_);
}

std::vector<std::string> Store::damage() {
  const std::scoped_lock lock(mutex_);
  std::vector<std::string> found;
  for (sql::Rows row = connection_.query("PRAGMA integrity_check"); row.next();) {
    if (row.text(0) != "ok") found.push_back("SQLite's integrity check: " + printable(row.text(0)));
  }
  for (sql::Rows row = connection_.query(
           "SELECT \"table\", parent, count(*) FROM pragma_foreign_key_check GROUP BY 1, 2");
       row.next();) {
    found.push_back(printable(fmt::format("{} rows of {} refer to rows that {} lacks",
                                          row.integer(2), row.text(0), row.text(1))));
  }
  // One at a time, so that writers get their turns.
  for (const std::string& key : binary_keys(connection_)) {
    const sql::Transaction snapshot(connection_, Kind::read);
    if (!read_binary(connection_, key) &&
        connection_.integer("SELECT count(*) FROM binaries WHERE key = ?", key) > 0) {
      found.push_back(fmt::format("the binary {} fails its checksum", printable(key)));
    }
  }
  return found;
}

Counts Store::prune(const Pruning& pruning) {
  const std::scoped_lock lock(mutex_);
  sql::Transaction transaction(connection_, Kind::write);
  const Counts before = read_counts(connection_);
  for (const Entry& entry : read_entries(connection_, pruning.filter)) {
    const Parts parts =
        pruning.choose(entry, !read_whole_winners(connection_, entry.id, entry.key).damage.empty());
    if (parts.winners) connection_.run("DELETE FROM winners WHERE problem = ?", entry.id);
    if (parts.trials) connection_.run("DELETE FROM trials WHERE problem = ?", entry.id);
    if (parts.miss) connection_.run("DELETE FROM misses WHERE problem = ?", entry.id);
  }
  delete_unused(connection_, pruning.generator);
  const Counts after = read_counts(connection_);
  if (!pruning.dry_run) {
    transaction.commit();
    connection_.run_script("VACUUM");
  }
  return {before.masks - after.masks,
          before.problems - after.problems,
          before.winners - after.winners,
          before.trials - after.trials,
          before.misses - after.misses,
          before.binaries - after.binaries,
          before.binary_bytes - after.binary_bytes};
}

}  // namespace maskforge
