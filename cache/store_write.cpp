#include "cache/rows.h"
#include "cache/store.h"
#include "problem/mask_codec.h"

namespace maskforge {
namespace {

using Kind = sql::Transaction::Kind;

constexpr std::string_view kNow = "strftime('%Y-%m-%dT%H:%M:%SZ', 'now')";

// Stores the problem and its masks unless they are there, and returns its id.
i64 insert_problem(sql::Connection& connection, const Problem& problem, const Key& key) {
  if (const i64 id = problem_id(connection, key)) return id;
  connection.run("INSERT INTO problems VALUES (NULL, ?, ?, ?, ?, ?, ?, ?)", key.mask_hash,
                 key.operation, key.parameters, key.arch, key.device, key.processors, key.batch);
  const i64 id = problem_id(connection, key);
  int position = 0;
  for (const Mask& mask : problem.operation->masks()) {
    connection.run("INSERT OR IGNORE INTO masks VALUES (?, ?, ?, ?, ?, ?, ?)", mask.hash(),
                   mask.shape().rows, mask.shape().cols, mask.block().rows, mask.block().cols,
                   mask.blocks(), encode_mask(mask));
    connection.run("INSERT INTO problem_masks VALUES (?, ?, ?)", id, position++, mask.hash());
  }
  return id;
}

// Replacing repairs a damaged binary.
void insert_binaries(sql::Connection& connection, std::span<const Binary> binaries) {
  for (const Binary& binary : binaries) {
    connection.run(
        "INSERT INTO binaries VALUES (?1, ?2, ?3) ON CONFLICT DO UPDATE SET checksum = ?2, "
        "code = ?3 WHERE checksum != ?2 OR code != ?3",
        binary.key, checksum(binary), binary.code);
  }
}

}  // namespace

void Store::put_winners(const Problem& problem, const Target& target,
                        std::span<const Winner> winners, std::span<const Binary> binaries) {
  const Key key = Key::of(problem, target);
  const std::scoped_lock lock(mutex_);
  sql::Transaction transaction(connection_, Kind::write);
  const i64 id = insert_problem(connection_, problem, key);
  insert_binaries(connection_, binaries);
  connection_.run("DELETE FROM winners WHERE problem = ?", id);
  for (const Winner& winner : winners) {
    connection_.run(
        fmt::format("INSERT INTO winners VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, {}, ?, ?, ?, ?)", kNow),
        id, winner.layout, winner.family, winner.config, winner.time_us, winner.generator,
        winner.compiler, winner.effort, winner.budget_s, join_keys(winner.binaries),
        checksum(key, winner), winner.plan, winner.fallback_plan);
  }
  connection_.run("DELETE FROM misses WHERE problem = ?", id);
  transaction.commit();
}

void Store::put_trials(const Problem& problem, const Target& target, const std::string& generator,
                       std::span<const Trial> trials) {
  const std::scoped_lock lock(mutex_);
  sql::Transaction transaction(connection_, Kind::write);
  const i64 id = insert_problem(connection_, problem, Key::of(problem, target));
  for (const Trial& trial : trials) {
    connection_.run("INSERT OR REPLACE INTO trials VALUES (?, ?, ?, ?, ?, ?)", id, generator,
                    trial.config, name_of(trial.status), trial.time_us, trial.message);
  }
  transaction.commit();
}

void Store::put_binaries(std::span<const Binary> binaries) {
  const std::scoped_lock lock(mutex_);
  sql::Transaction transaction(connection_, Kind::write);
  insert_binaries(connection_, binaries);
  transaction.commit();
}

void Store::put_names(const Key& key, std::span<const std::string> names) {
  const std::scoped_lock lock(mutex_);
  const i64 id = problem_id(connection_, key);
  for (const std::string& name : names) {
    if (id == 0 || name.empty() ||
        connection_.integer("SELECT count(*) FROM names WHERE problem = ? AND name = ?", id, name) >
            0) {
      continue;
    }
    connection_.run("INSERT OR IGNORE INTO names VALUES (?, ?)", id, name);
  }
}

void Store::put_miss(const Problem& problem, const Target& target, const std::string& name) {
  const std::scoped_lock lock(mutex_);
  sql::Transaction transaction(connection_, Kind::write);
  const i64 id = insert_problem(connection_, problem, Key::of(problem, target));
  connection_.run(fmt::format("INSERT INTO misses VALUES (?, 1, {0}, {0}) ON CONFLICT DO UPDATE "
                              "SET requests = requests + 1, last_at = excluded.last_at",
                              kNow),
                  id);
  if (!name.empty()) connection_.run("INSERT OR IGNORE INTO names VALUES (?, ?)", id, name);
  transaction.commit();
}

}  // namespace maskforge
