#include <algorithm>

#include "cache/eviction.h"
#include "cache/rows.h"
#include "cache/schema.h"
#include "problem/mask/mask_codec.h"

namespace maskforge {
namespace {

std::string now(sql::Connection& connection) {
  return connection.query("SELECT strftime('%Y-%m-%dT%H:%M:%SZ', 'now')").texts().at(0);
}

// Replacing repairs a damaged mask.
void insert_masks(sql::Connection& connection, i64 problem, std::span<const Mask> masks) {
  int position = 0;
  for (const Mask& mask : masks) {
    connection.run(
        "INSERT INTO masks VALUES (?, ?, ?, ?, ?, ?, ?) ON CONFLICT DO UPDATE SET pattern = ?7 "
        "WHERE pattern != ?7",
        mask.hash(), mask.shape().rows, mask.shape().cols, mask.block().rows, mask.block().cols,
        mask.blocks(), encode_mask(mask));
    connection.run(
        "INSERT INTO problem_masks VALUES (?, ?, ?) ON CONFLICT DO UPDATE SET mask = ?3 "
        "WHERE mask != ?3",
        problem, position++, mask.hash());
  }
}

// Stores the problem and its masks unless it is there, and returns its id.
i64 insert_problem(sql::Connection& connection, const Key& key, std::span<const Mask> masks) {
  if (const i64 id = problem_id(connection, key)) return id;
  connection.run("INSERT INTO problems VALUES (NULL, ?, ?, ?, ?, ?, ?, ?)", key.mask_hash,
                 key.operation, key.parameters, key.arch, key.device, key.processors, key.batch);
  const i64 id = problem_id(connection, key);
  insert_masks(connection, id, masks);
  return id;
}

void insert_name(sql::Connection& connection, i64 problem, const std::string& name) {
  if (!name.empty()) connection.run("INSERT OR IGNORE INTO names VALUES (?, ?)", problem, name);
}

// Replacing repairs a damaged binary.
void insert_binary(sql::Connection& connection, const Binary& binary) {
  connection.run(
      "INSERT INTO binaries VALUES (?1, ?2, ?3) ON CONFLICT DO UPDATE SET checksum = ?2, "
      "code = ?3 WHERE checksum != ?2 OR code != ?3",
      binary.key, checksum(binary), binary.code);
}

void replace_energies(sql::Connection& connection, i64 problem, std::span<const Winner> winners) {
  ensure_energy_table(connection);
  connection.run("DELETE FROM energy WHERE problem = ?", problem);
  for (const Winner& winner : winners) {
    if (!winner.energy) continue;
    connection.run("INSERT INTO energy VALUES (?, ?, ?, ?)", problem, winner.layout,
                   winner.energy->joules, winner.energy->watts);
  }
}

// Stores only those of the binaries that the winners use.
void replace_winners(sql::Connection& connection, i64 problem, const Key& key,
                     std::span<const Winner> winners, std::span<const Binary> binaries) {
  connection.run("DELETE FROM winners WHERE problem = ?", problem);
  if (key.is_for_energy()) replace_energies(connection, problem, winners);
  for (const Winner& winner : winners) {
    connection.run("INSERT INTO winners VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?)",
                   problem, winner.layout, winner.family, winner.config, winner.time_us,
                   winner.estimate_us, winner.shared_bytes, winner.generator, winner.compiler,
                   winner.effort, winner.budget_s, winner.tuned_at, join_keys(winner.binaries),
                   checksum(key, winner), winner.plan, winner.fallback_plan);
    for (const Binary& binary : binaries) {
      if (std::ranges::count(winner.binaries, binary.key) > 0) insert_binary(connection, binary);
    }
  }
}

// A wrong result is never forgotten. Otherwise the shortest time stays, and any time beats none.
void merge_trial(sql::Connection& connection, i64 problem, const Trial& trial) {
  connection.run(
      "INSERT INTO trials VALUES (?, ?, ?, ?, ?, ?) ON CONFLICT DO UPDATE SET status = ?4, "
      "time_us = ?5, message = ?6 WHERE (?4 != 'wrong', ?5 IS NULL, ifnull(?5, 0), ?4, ?6) < "
      "(status != 'wrong', time_us IS NULL, ifnull(time_us, 0), status, message)",
      problem, trial.generator, trial.config, name_of(trial.status), trial.time_us, trial.message);
}

// Adding the counts up would make a repeated merge count twice.
void merge_miss(sql::Connection& connection, i64 problem, const Miss& miss) {
  connection.run(
      "INSERT INTO misses VALUES (?, ?, ?, ?) ON CONFLICT DO UPDATE SET "
      "requests = max(requests, ?2), first_at = min(first_at, ?3), last_at = max(last_at, ?4)",
      problem, miss.requests, miss.first_at, miss.last_at);
}

void delete_miss(sql::Connection& connection, i64 problem) {
  connection.run("DELETE FROM misses WHERE problem = ?", problem);
}

}  // namespace

void Store::put_winners(const Problem& problem, const Target& target,
                        std::span<const Winner> winners, std::span<const Binary> binaries,
                        const Combine& combine) {
  const Key key = Key::of(problem, target);
  const std::vector<Mask> masks = problem.operation->masks();
  auto transaction = begin_write();
  const i64 id = insert_problem(connection_, key, masks);
  insert_masks(connection_, id, masks);
  std::vector<Winner> kept(winners.begin(), winners.end());
  for (Winner& winner : kept) {
    if (winner.tuned_at.empty()) winner.tuned_at = now(connection_);
  }
  if (combine) kept = combine(read_whole_winners(connection_, id, key).winners, kept);
  replace_winners(connection_, id, key, kept, binaries);
  delete_miss(connection_, id);
  transaction.commit();
}

void Store::restamp(const Key& key, std::span<const Winner> winners) {
  auto transaction = begin_write();
  const i64 id = problem_id(connection_, key);
  std::vector<Winner> held = read_whole_winners(connection_, id, key).winners;
  if (held.empty()) return;
  const std::string before = held.front().generator;
  for (Winner& winner : held) winner.generator = winners.front().generator;
  if (!std::ranges::equal(held, winners)) return;
  for (const Winner& winner : winners) {
    connection_.run(
        "UPDATE OR IGNORE trials SET generator = ? WHERE problem = ? AND generator = ? AND "
        "instr(config, printf('\"family\":\"%s\"', ?))",
        winner.generator, id, before, winner.family);
  }
  replace_winners(connection_, id, key, winners, {});
  transaction.commit();
}

void Store::put_trials(const Problem& problem, const Target& target, const std::string& generator,
                       std::span<const Trial> trials) {
  auto transaction = begin_write();
  const i64 id = insert_problem(connection_, Key::of(problem, target), problem.operation->masks());
  for (const Trial& trial : trials) {
    connection_.run("INSERT OR REPLACE INTO trials VALUES (?, ?, ?, ?, ?, ?)", id, generator,
                    trial.config, name_of(trial.status), trial.time_us, trial.message);
  }
  transaction.commit();
}

void Store::put_binaries(std::span<const Binary> binaries) {
  auto transaction = begin_write();
  const i64 bytes_before = used_bytes(connection_);
  for (const Binary& binary : binaries) insert_binary(connection_, binary);
  evict_if_grown(connection_, bytes_before);
  transaction.commit();
}

void Store::put_names(const Key& key, std::span<const std::string> names) {
  {
    const auto snapshot = begin_read();
    const i64 id = problem_id(connection_, key);
    const std::vector<std::string> stored = read_names(connection_, id);
    const auto is_stored = [&](const std::string& name) {
      return name.empty() || std::ranges::count(stored, name) > 0;
    };
    if (id == 0 || std::ranges::all_of(names, is_stored)) return;
  }
  auto transaction = begin_write();
  const i64 id = problem_id(connection_, key);  // it may have been pruned meanwhile
  if (id == 0) return;
  for (const std::string& name : names) insert_name(connection_, id, name);
  transaction.commit();
}

void Store::put_miss(const Problem& problem, const Target& target, const std::string& name) {
  auto transaction = begin_write();
  const i64 bytes_before = used_bytes(connection_);
  const i64 id = insert_problem(connection_, Key::of(problem, target), problem.operation->masks());
  connection_.run(
      "INSERT INTO misses VALUES (?, 1, ?2, ?2) ON CONFLICT DO UPDATE SET "
      "requests = requests + 1, last_at = ?2",
      id, now(connection_));
  insert_name(connection_, id, name);
  evict_if_grown(connection_, bytes_before);
  transaction.commit();
}

void Store::forget_miss(const Key& key) {
  if (const auto snapshot = begin_read(); !read_miss(connection_, problem_id(connection_, key)))
    return;
  auto transaction = begin_write();
  delete_miss(connection_, problem_id(connection_, key));
  transaction.commit();
}

void Store::forget_trials(const Key& key) {
  auto transaction = begin_write();
  connection_.run("DELETE FROM trials WHERE problem = ?", problem_id(connection_, key));
  transaction.commit();
}

i64 Store::merge(std::span<const Record> records, const std::string& generator,
                 const Combine& combine) {
  auto transaction = begin_write();
  i64 changed = 0;
  for (const Record& record : records) {
    const i64 id = insert_problem(connection_, record.key, record.masks);
    insert_masks(connection_, id, record.masks);
    for (const std::string& name : record.names) insert_name(connection_, id, name);
    for (const Trial& trial : record.trials) merge_trial(connection_, id, trial);
    const std::vector<Winner> held = read_whole_winners(connection_, id, record.key).winners;
    const std::vector<Winner> kept = combine(held, record.winners);
    if (!std::ranges::is_permutation(kept, held)) {
      replace_winners(connection_, id, record.key, kept, record.binaries);
      ++changed;
    }
    if (!kept.empty() && kept[0].time_us && kept[0].generator == generator) {
      delete_miss(connection_, id);
    } else if (record.miss) {
      merge_miss(connection_, id, *record.miss);
    }
  }
  transaction.commit();
  return changed;
}

}  // namespace maskforge
