#include <set>

#include "base/hash.h"
#include "cache/journal.h"
#include "cache/rows.h"
#include "cache/schema.h"

namespace maskforge {
namespace {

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

void delete_unused(sql::Connection& connection, const std::string& generator) {
  connection.run(
      "DELETE FROM trials WHERE generator != ? AND generator NOT IN "
      "(SELECT generator FROM winners WHERE problem = trials.problem)",
      generator);
  delete_empty_problems(connection);
  if (has_energy_table(connection))
    connection.run("DELETE FROM energy WHERE problem NOT IN (SELECT problem FROM winners)");
  const std::set<std::string> needed = winners_binaries(connection);
  for (const std::string& key : connection.query("SELECT key FROM binaries").texts()) {
    if (!needed.contains(key)) connection.run("DELETE FROM binaries WHERE key = ?", key);
  }
}

std::vector<std::string> structural_damage(sql::Connection& connection) {
  std::vector<std::string> found = connection
                                       .query(R"sql(
    SELECT 'SQLite''s integrity check: ' || integrity_check FROM pragma_integrity_check
      WHERE integrity_check != 'ok'
    UNION ALL
    SELECT printf('%d rows of %s refer to rows that %s lacks', count(*), "table", parent)
      FROM pragma_foreign_key_check GROUP BY "table", parent)sql")
                                       .texts();
  std::ranges::transform(found, found.begin(), printable);
  return found;
}

// A seal takes the place of a commit's random stamp; see journal.h. So equal exports are equal
// files.
i64 seal_of(sql::Connection& connection) {
  std::string hash;
  for (const char* const query : {"SELECT problem, checksum FROM winners ORDER BY problem, layout",
                                  "SELECT problem, name FROM names ORDER BY problem, name"}) {
    for (sql::Rows row = connection.query(query); row.next();)
      hash = hash_parts({hash, row.text(0), row.text(1)});
  }
  return std::stoll(hash_parts({hash}).substr(0, 8), nullptr, 16) & sql::kLargestStamp;
}

}  // namespace

std::set<std::string> winners_binaries(sql::Connection& connection) {
  std::set<std::string> keys;
  for (sql::Rows row = connection.query("SELECT binaries FROM winners"); row.next();) {
    for (std::string& key : split_keys(row.text(0))) keys.insert(std::move(key));
  }
  return keys;
}

void delete_empty_problems(sql::Connection& connection) {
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
}

void Store::seal() {
  connection_.run_script(fmt::format("PRAGMA schema_version = {}", seal_of(connection_)).c_str());
}

bool Store::is_sealed() {
  const auto snapshot = begin_read();
  return seal_of(connection_) == connection_.integer("PRAGMA schema_version");
}

Counts Store::counts() {
  const auto snapshot = begin_read();
  return read_counts(connection_);
}

bool Store::has_tuning() {
  const auto snapshot = begin_read();
  return connection_.integer(
             "SELECT EXISTS (SELECT 1 FROM winners) OR EXISTS (SELECT 1 FROM trials)") != 0;
}

std::vector<std::string> Store::damage() {
  std::vector<std::string> found;
  std::vector<std::string> binaries;
  {
    const auto snapshot = begin_read();
    found = structural_damage(connection_);
    binaries = connection_.query("SELECT key FROM binaries").texts();
  }
  // One at a time, so that writers are not held up.
  for (const std::string& key : binaries) {
    const auto snapshot = begin_read();
    if (!read_binary(connection_, key) &&
        connection_.integer("SELECT count(*) FROM binaries WHERE key = ?", key) > 0) {
      found.push_back(fmt::format("the binary {} fails its checksum", printable(key)));
    }
  }
  return found;
}

Counts Store::prune(const Pruning& pruning) {
  auto transaction = begin_write();
  const Counts before = read_counts(connection_);
  for (const Entry& entry : read_entries(connection_, pruning.filter)) {
    const bool damaged = !read_whole_winners(connection_, entry.id, entry.key).damage.empty();
    const Parts parts = pruning.choose(entry, damaged);
    if (parts.winners) connection_.run("DELETE FROM winners WHERE problem = ?", entry.id);
    if (parts.trials) connection_.run("DELETE FROM trials WHERE problem = ?", entry.id);
    if (parts.miss) connection_.run("DELETE FROM misses WHERE problem = ?", entry.id);
    if (parts.name) {
      connection_.run("DELETE FROM names WHERE problem = ?1 AND (name = ?2 OR name GLOB ?2)",
                      entry.id, pruning.filter.name);
    }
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
