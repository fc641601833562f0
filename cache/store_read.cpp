#include <algorithm>

#include "cache/rows.h"
#include "cache/schema.h"
#include "problem/mask/mask_codec.h"

namespace maskforge {
namespace {

constexpr std::string_view kKeyColumns =
    "mask_hash, operation, parameters, arch, device, processors, batch";
constexpr std::string_view kWinnerColumns =
    "layout, family, config, time_us, generator, compiler, effort, budget_s, tuned_at, "
    "estimate_us, shared_bytes";
constexpr std::string_view kFastestFirst =
    "FROM winners WHERE problem = ? ORDER BY ifnull(time_us, estimate_us), layout";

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

// `rest` is the query from its FROM on.
template <class... Values>
std::vector<Key> select_keys(sql::Connection& connection, std::string_view rest,
                             const Values&... values) {
  return connection.query(fmt::format("SELECT {} {}", kKeyColumns, rest), values...).map(read_key);
}

Winner read_winner(const sql::Rows& row) {
  return {row.text(0), row.text(1), row.text(2),    row.real_or_null(3),
          row.text(4), row.text(5), row.text(6),    row.real_or_null(7),
          row.text(8), row.real(9), row.integer(10)};
}

std::optional<Energy> read_energy(sql::Connection& connection, i64 problem,
                                  const std::string& layout) {
  sql::Rows row = connection.query(
      "SELECT joules, watts FROM energy WHERE problem = ? AND layout = ?", problem, layout);
  if (!row.next()) return std::nullopt;
  return Energy{row.real(0), row.real(1)};
}

// Unchanged if it does not match its checksum.
void add_plans(Winner& winner, const sql::Rows& row, const Key& key) {
  Winner whole = winner;
  whole.binaries = split_keys(row.text(11));
  whole.plan = row.blob(13);
  whole.fallback_plan = row.blob(14);
  if (checksum(key, whole) == row.text(12)) winner = std::move(whole);
}

std::vector<Winner> read_winners(sql::Connection& connection, i64 problem, const Key& key,
                                 bool with_plans = true) {
  const std::string select =
      fmt::format("SELECT {}{} {}", kWinnerColumns,
                  with_plans ? ", binaries, checksum, plan, fallback_plan" : "", kFastestFirst);
  const bool has_energy = key.is_for_energy() && has_energy_table(connection);
  std::vector<Winner> winners = connection.query(select, problem).map([&](const sql::Rows& row) {
    Winner winner = read_winner(row);
    if (has_energy) winner.energy = read_energy(connection, problem, winner.layout);
    if (with_plans) add_plans(winner, row, key);
    return winner;
  });
  if (has_energy) std::ranges::stable_sort(winners, {}, &Winner::cost);
  return winners;
}

std::vector<Trial> read_trials(sql::Connection& connection, i64 problem) {
  sql::Rows rows = connection.query(
      "SELECT config, status, time_us, message, generator FROM trials WHERE problem = ? "
      "ORDER BY time_us NULLS LAST",
      problem);
  return rows.map([](const sql::Rows& row) {
    return Trial{row.text(0), find_name<TrialStatus>(row.text(1)).value_or(TrialStatus::failed),
                 row.real_or_null(2), row.text(3), row.text(4)};
  });
}

// None if they are not those that the key names.
std::vector<Mask> read_masks(sql::Connection& connection, i64 problem, const Key& key) {
  sql::Rows rows = connection.query(
      "SELECT pattern FROM problem_masks JOIN masks ON hash = mask WHERE problem = ? "
      "ORDER BY position",
      problem);
  try {
    std::vector<Mask> found =
        rows.map([](const sql::Rows& row) { return decode_mask(row.blob(0)); });
    return Key::hash_of(found) == key.mask_hash ? found : std::vector<Mask>();
  } catch (const InputError&) {
    return {};
  }
}

}  // namespace

std::vector<std::string> read_names(sql::Connection& connection, i64 problem) {
  return connection.query("SELECT name FROM names WHERE problem = ?", problem).texts();
}

std::optional<Miss> read_miss(sql::Connection& connection, i64 problem) {
  sql::Rows row =
      connection.query("SELECT requests, first_at, last_at FROM misses WHERE problem = ?", problem);
  if (!row.next()) return std::nullopt;
  return Miss{row.integer(0), row.text(1), row.text(2)};
}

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
  sql::Rows rows = connection.query(
      fmt::format("SELECT {}, id, rows, cols, block_rows, block_cols, blocks, requests FROM "
                  "problems LEFT JOIN problem_masks AS first ON first.problem = id AND "
                  "position = 0 LEFT JOIN masks ON hash = mask LEFT JOIN misses ON "
                  "misses.problem = id WHERE {} ORDER BY id",
                  kKeyColumns, kFilter),
      filter.name, filter.mask, filter.device, filter.operation, filter.id);
  return rows.map([&](const sql::Rows& row) {
    const i64 id = row.integer(7);
    const Key key = read_key(row);
    return Entry{.id = id,
                 .key = key,
                 .shape = {row.integer(8), row.integer(9)},
                 .block = {row.integer(10), row.integer(11)},
                 .blocks = row.integer(12),
                 .names = read_names(connection, id),
                 .winners = read_winners(connection, id, key, /*with_plans=*/false),
                 .misses = row.integer(13)};
  });
}

std::vector<Winner> Store::winners(const Key& key) {
  const auto snapshot = begin_read();
  return read_winners(connection_, problem_id(connection_, key), key);
}

std::optional<Binary> Store::binary(const std::string& key) {
  const auto snapshot = begin_read();
  return read_binary(connection_, key);
}

std::vector<Trial> Store::trials(const Key& key, const std::string& generator) {
  const auto snapshot = begin_read();
  std::vector<Trial> found = read_trials(connection_, problem_id(connection_, key));
  if (generator.empty()) return found;
  std::erase_if(found, [&](const Trial& trial) { return trial.generator != generator; });
  return found;
}

std::vector<Mask> Store::masks(const Key& key) {
  const auto snapshot = begin_read();
  const i64 id = problem_id(connection_, key);
  std::vector<Mask> found = read_masks(connection_, id, key);
  if (id != 0 && found.empty()) refuse("the stored mask {} is damaged", excerpt(key.mask_hash));
  return found;
}

Record Store::record(const Key& key) {
  const auto snapshot = begin_read();
  const i64 id = problem_id(connection_, key);
  if (id == 0) return {key};
  Record record = read_whole_winners(connection_, id, key);
  record.masks = read_masks(connection_, id, key);
  if (record.masks.empty()) record.damage = "its mask does not match its hash";
  record.names = read_names(connection_, id);
  record.trials = read_trials(connection_, id);
  record.miss = read_miss(connection_, id);
  return record;
}

std::vector<Key> Store::keys() {
  const auto snapshot = begin_read();
  return select_keys(connection_, "FROM problems ORDER BY id");
}

std::vector<Key> Store::tuned_keys(const std::string& mask_hash) {
  const auto snapshot = begin_read();
  return select_keys(
      connection_,
      "FROM problems WHERE mask_hash = ? AND EXISTS (SELECT 1 FROM winners WHERE problem = id)",
      mask_hash);
}

std::vector<Key> Store::missed_keys() {
  const auto snapshot = begin_read();
  // CROSS keeps the small table in the outer loop.
  return select_keys(
      connection_,
      "FROM misses CROSS JOIN problems ON id = problem ORDER BY requests DESC, first_at, id");
}

std::vector<std::string> Store::similar_configs(const Key& key, const Mask& mask, int limit) {
  const auto snapshot = begin_read();
  sql::Rows rows = connection_.query(
      "SELECT config FROM problems JOIN problem_masks AS first ON first.problem = id AND "
      "position = 0 JOIN masks ON hash = mask JOIN winners ON winners.problem = id "
      "WHERE operation = ? AND arch = ? AND batch = ? AND block_rows = ? AND block_cols = ? AND "
      "time_us = (SELECT min(time_us) FROM winners WHERE problem = id) GROUP BY config "
      "ORDER BY min((rows != ? OR cols != ?) + abs(blocks - ?8) / (blocks + ?8 + 1.0)) LIMIT ?9",
      key.operation, key.arch, key.batch, mask.block().rows, mask.block().cols, mask.shape().rows,
      mask.shape().cols, mask.blocks(), limit);
  return rows.texts();
}

std::vector<Entry> Store::entries(const Filter& filter) {
  const auto snapshot = begin_read();
  std::vector<Entry> found = read_entries(connection_, filter);
  std::erase_if(found, [](const Entry& each) { return each.winners.empty() && each.misses == 0; });
  return found;
}

}  // namespace maskforge
