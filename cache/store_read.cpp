#include <algorithm>

#include "cache/rows.h"
#include "problem/mask/mask_codec.h"

namespace maskforge {
namespace {

using Kind = sql::Transaction::Kind;

constexpr std::string_view kKeyColumns =
    "mask_hash, operation, parameters, arch, device, processors, batch";
constexpr std::string_view kWinnerColumns =
    "layout, family, config, time_us, generator, compiler, effort, budget_s, tuned_at, "
    "estimate_us, shared_bytes";

// Takes a Filter's fields in their order.
constexpr std::string_view kFilter = R"sql(
  (?1 = '' OR id IN (SELECT problem FROM names WHERE name = ?1 OR name GLOB ?1)) AND
  (?2 = '' OR substr(mask_hash, 1, length(?2)) = ?2) AND
  (?3 = '' OR arch IN (?3, ?3 || 'a') OR ?3 = iif(arch GLOB 'sm_*', 'cuda', 'cpu') OR
   instr(' ' || lower(replace(device, '-', ' ')) || ' ',
         ' ' || lower(replace(?3, '-', ' ')) || ' ')) AND
  (?4 = '' OR operation = ?4 OR instr(parameters, '"' || ?4 || '":')) AND
  (?5 = 0 OR id = ?5))sql";

Key read_key(const sql::Rows& row) {
  return {row.text(0), row.text(1),    row.text(2),   row.text(3),
          row.text(4), row.integer(5), row.integer(6)};
}

std::vector<Key> read_keys(sql::Rows rows) {
  std::vector<Key> found;
  while (rows.next()) found.push_back(read_key(rows));
  return found;
}

Winner read_winner(const sql::Rows& row) {
  return {row.text(0), row.text(1), row.text(2),    row.real_or_null(3),
          row.text(4), row.text(5), row.text(6),    row.real_or_null(7),
          row.text(8), row.real(9), row.integer(10)};
}

void sort_fastest_first(std::vector<Winner>& winners) {
  std::ranges::sort(winners, {}, [](const Winner& winner) {
    return std::pair<double, std::string_view>(winner.expected_us(), winner.layout);
  });
}

std::vector<Winner> read_winners(sql::Connection& connection, i64 problem, const Key& key) {
  sql::Rows row = connection.query(
      fmt::format(
          "SELECT {}, binaries, checksum, plan, fallback_plan FROM winners WHERE problem = ?",
          kWinnerColumns),
      problem);
  std::vector<Winner> found;
  while (row.next()) {
    Winner whole = read_winner(row);
    whole.binaries = split_keys(row.text(11));
    whole.plan = row.blob(13);
    whole.fallback_plan = row.blob(14);
    found.push_back(checksum(key, whole) == row.text(12) ? std::move(whole) : read_winner(row));
  }
  sort_fastest_first(found);
  return found;
}

std::vector<Trial> read_trials(sql::Connection& connection, i64 problem) {
  sql::Rows row = connection.query(
      "SELECT config, status, time_us, message, generator FROM trials WHERE problem = ? "
      "ORDER BY time_us NULLS LAST",
      problem);
  std::vector<Trial> found;
  while (row.next()) {
    found.push_back({row.text(0), find_name<TrialStatus>(row.text(1)).value_or(TrialStatus::failed),
                     row.real_or_null(2), row.text(3), row.text(4)});
  }
  return found;
}

std::vector<std::string> read_names(sql::Connection& connection, i64 problem) {
  sql::Rows row = connection.query("SELECT name FROM names WHERE problem = ?", problem);
  std::vector<std::string> found;
  while (row.next()) found.push_back(row.text(0));
  return found;
}

// None if they are not those that the key names.
std::vector<Mask> read_masks(sql::Connection& connection, i64 problem, const Key& key) {
  sql::Rows row = connection.query(
      "SELECT pattern FROM problem_masks JOIN masks ON hash = mask WHERE problem = ? "
      "ORDER BY position",
      problem);
  std::vector<Mask> found;
  while (row.next()) {
    try {
      found.push_back(decode_mask(row.blob(0)));
    } catch (const InputError&) {
      return {};
    }
  }
  if (Key::hash_of(found) != key.mask_hash) return {};
  return found;
}

}  // namespace

std::optional<Binary> read_binary(sql::Connection& connection, const std::string& key) {
  sql::Rows row = connection.query("SELECT code, checksum FROM binaries WHERE key = ?", key);
  if (!row.next()) return std::nullopt;
  Binary found{key, row.blob(0)};
  if (checksum(found) != row.text(1)) return std::nullopt;
  return found;
}

Record read_whole_winners(sql::Connection& connection, i64 problem, const Key& key) {
  Record record{.key = key, .winners = read_winners(connection, problem, key)};
  for (const Winner& winner : record.winners) {
    const auto damaged = [&](std::string_view how) {
      return Record{
          .key = key,
          .damage = fmt::format("its winner in the layout {} {}", excerpt(winner.layout), how)};
    };
    if (winner.plan.empty()) return damaged("fails its checksum");
    for (const std::string& id : winner.binaries) {
      std::optional<Binary> binary = read_binary(connection, id);
      if (!binary) return damaged("has a binary that is missing or fails its checksum");
      record.binaries.push_back(std::move(*binary));
    }
  }
  return record;
}

std::vector<Entry> read_entries(sql::Connection& connection, const Filter& filter) {
  sql::Rows row = connection.query(
      fmt::format("SELECT {}, id, rows, cols, block_rows, block_cols, blocks, requests FROM "
                  "problems LEFT JOIN problem_masks AS first ON first.problem = id AND "
                  "position = 0 LEFT JOIN masks ON hash = mask LEFT JOIN misses ON "
                  "misses.problem = id WHERE {} ORDER BY id",
                  kKeyColumns, kFilter),
      filter.name, filter.mask, filter.device, filter.operation, filter.id);
  const std::string select_winners =
      fmt::format("SELECT {} FROM winners WHERE problem = ?", kWinnerColumns);
  std::vector<Entry> found;
  while (row.next()) {
    Entry& entry = found.emplace_back(Entry{.id = row.integer(7),
                                            .key = read_key(row),
                                            .shape = {row.integer(8), row.integer(9)},
                                            .block = {row.integer(10), row.integer(11)},
                                            .blocks = row.integer(12),
                                            .names = read_names(connection, row.integer(7)),
                                            .misses = row.integer(13)});
    for (sql::Rows winner = connection.query(select_winners, entry.id); winner.next();) {
      entry.winners.push_back(read_winner(winner));
    }
    sort_fastest_first(entry.winners);
  }
  return found;
}

std::vector<Winner> Store::winners(const Key& key) {
  const std::scoped_lock lock(mutex_);
  const sql::Transaction snapshot(connection_, Kind::read);
  return read_winners(connection_, problem_id(connection_, key), key);
}

std::optional<Binary> Store::binary(const std::string& key) {
  const std::scoped_lock lock(mutex_);
  return read_binary(connection_, key);
}

std::vector<Trial> Store::trials(const Key& key, const std::string& generator) {
  const std::scoped_lock lock(mutex_);
  const sql::Transaction snapshot(connection_, Kind::read);
  std::vector<Trial> found = read_trials(connection_, problem_id(connection_, key));
  std::erase_if(found, [&](const Trial& trial) { return trial.generator != generator; });
  return found;
}

std::vector<Mask> Store::masks(const Key& key) {
  const std::scoped_lock lock(mutex_);
  const sql::Transaction snapshot(connection_, Kind::read);
  const i64 id = problem_id(connection_, key);
  std::vector<Mask> found = read_masks(connection_, id, key);
  if (id != 0 && found.empty()) refuse("the stored mask {} is damaged", excerpt(key.mask_hash));
  return found;
}

Record Store::record(const Key& key) {
  const std::scoped_lock lock(mutex_);
  const sql::Transaction snapshot(connection_, Kind::read);
  const i64 id = problem_id(connection_, key);
  if (id == 0) return {key};
  Record record = read_whole_winners(connection_, id, key);
  record.masks = read_masks(connection_, id, key);
  if (record.masks.empty()) record.damage = "its mask does not match its hash";
  record.names = read_names(connection_, id);
  record.trials = read_trials(connection_, id);
  sql::Rows miss =
      connection_.query("SELECT requests, first_at, last_at FROM misses WHERE problem = ?", id);
  if (miss.next()) record.miss = {miss.integer(0), miss.text(1), miss.text(2)};
  return record;
}

std::vector<Key> Store::keys() {
  const std::scoped_lock lock(mutex_);
  return read_keys(
      connection_.query(fmt::format("SELECT {} FROM problems ORDER BY id", kKeyColumns)));
}

std::vector<Key> Store::tuned_keys(const std::string& mask_hash) {
  const std::scoped_lock lock(mutex_);
  return read_keys(
      connection_.query(fmt::format("SELECT {} FROM problems WHERE mask_hash = ? AND "
                                    "EXISTS (SELECT 1 FROM winners WHERE problem = id)",
                                    kKeyColumns),
                        mask_hash));
}

std::vector<Key> Store::missed_keys() {
  const std::scoped_lock lock(mutex_);
  // CROSS keeps the small table in the outer loop.
  return read_keys(
      connection_.query(fmt::format("SELECT {} FROM misses CROSS JOIN problems ON id = problem "
                                    "ORDER BY requests DESC, first_at, id",
                                    kKeyColumns)));
}

std::vector<std::string> Store::similar_configs(const Key& key, const Mask& mask, int limit) {
  const std::scoped_lock lock(mutex_);
  sql::Rows row = connection_.query(
      "SELECT config FROM problems JOIN problem_masks AS first ON first.problem = id AND "
      "position = 0 JOIN masks ON hash = mask JOIN winners ON winners.problem = id "
      "WHERE operation = ? AND arch = ? AND batch = ? AND block_rows = ? AND block_cols = ? AND "
      "time_us = (SELECT min(time_us) FROM winners WHERE problem = id) GROUP BY config "
      "ORDER BY min((rows != ? OR cols != ?) + abs(blocks - ?8) / (blocks + ?8 + 1.0)) LIMIT ?9",
      key.operation, key.arch, key.batch, mask.block().rows, mask.block().cols, mask.shape().rows,
      mask.shape().cols, mask.blocks(), limit);
  std::vector<std::string> found;
  while (row.next()) found.push_back(row.text(0));
  return found;
}

std::vector<Entry> Store::entries(const Filter& filter) {
  const std::scoped_lock lock(mutex_);
  const sql::Transaction snapshot(connection_, Kind::read);
  std::vector<Entry> found = read_entries(connection_, filter);
  std::erase_if(found, [](const Entry& each) { return each.winners.empty() && each.misses == 0; });
  return found;
}

}  // namespace maskforge
