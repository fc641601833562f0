#include <map>

#include "cache/rows.h"
#include "cache/store.h"
#include "problem/mask_codec.h"

namespace maskforge {
namespace {

constexpr std::string_view kKeyColumns =
    "mask_hash, operation, parameters, arch, device, processors, batch";
constexpr std::string_view kWinnerColumns =
    "layout, family, config, time_us, generator, compiler, effort, budget_s, tuned_at";
constexpr std::string_view kFastestFirst = "time_us NULLS LAST, layout";

Key read_key(const sql::Rows& row) {
  return {row.text(0), row.text(1),    row.text(2),   row.text(3),
          row.text(4), row.integer(5), row.integer(6)};
}

Winner read_winner(const sql::Rows& row) {
  return {row.text(0), row.text(1), row.text(2),         row.real_or_null(3), row.text(4),
          row.text(5), row.text(6), row.real_or_null(7), row.text(8)};
}

}  // namespace

std::vector<Winner> Store::winners(const Key& key) {
  const std::scoped_lock lock(mutex_);
  const sql::Transaction snapshot(connection_, sql::Transaction::Kind::read);
  sql::Rows row = connection_.query(
      fmt::format("SELECT {}, binaries, checksum, plan, fallback_plan FROM winners "
                  "WHERE problem = ? ORDER BY {}",
                  kWinnerColumns, kFastestFirst),
      problem_id(connection_, key));
  std::vector<Winner> found;
  while (row.next()) {
    Winner whole = read_winner(row);
    whole.binaries = split_keys(row.text(9));
    whole.plan = row.blob(11);
    whole.fallback_plan = row.blob(12);
    found.push_back(checksum(key, whole) == row.text(10) ? std::move(whole) : read_winner(row));
  }
  return found;
}

std::optional<Binary> Store::binary(const std::string& key) {
  const std::scoped_lock lock(mutex_);
  sql::Rows row = connection_.query("SELECT code, checksum FROM binaries WHERE key = ?", key);
  if (!row.next()) return std::nullopt;
  Binary found{key, row.blob(0)};
  if (checksum(found) != row.text(1)) return std::nullopt;
  return found;
}

std::vector<Trial> Store::trials(const Key& key, const std::string& generator) {
  const std::scoped_lock lock(mutex_);
  const sql::Transaction snapshot(connection_, sql::Transaction::Kind::read);
  sql::Rows row = connection_.query(
      "SELECT config, status, time_us, message FROM trials WHERE problem = ? AND generator = ? "
      "ORDER BY time_us NULLS LAST",
      problem_id(connection_, key), generator);
  std::vector<Trial> found;
  while (row.next()) {
    found.push_back({row.text(0), find_name<TrialStatus>(row.text(1)).value_or(TrialStatus::failed),
                     row.real_or_null(2), row.text(3)});
  }
  return found;
}

std::vector<Mask> Store::masks(const Key& key) {
  const std::scoped_lock lock(mutex_);
  const sql::Transaction snapshot(connection_, sql::Transaction::Kind::read);
  sql::Rows row = connection_.query(
      "SELECT pattern, hash FROM problem_masks JOIN masks ON hash = mask WHERE problem = ? "
      "ORDER BY position",
      problem_id(connection_, key));
  std::vector<Mask> found;
  while (row.next()) {
    found.push_back(decode_mask(row.blob(0)));
    if (found.back().hash() != row.text(1))
      refuse("the stored mask {} is damaged", excerpt(row.text(1)));
  }
  return found;
}

std::vector<Key> Store::tuned_keys(const std::string& mask_hash) {
  const std::scoped_lock lock(mutex_);
  sql::Rows row = connection_.query(fmt::format("SELECT {} FROM problems WHERE mask_hash = ? AND "
                                                "EXISTS (SELECT 1 FROM winners WHERE problem = id)",
                                                kKeyColumns),
                                    mask_hash);
  std::vector<Key> found;
  while (row.next()) found.push_back(read_key(row));
  return found;
}

std::vector<std::string> Store::similar_configs(const Key& key, const Mask& mask, int limit) {
  const std::scoped_lock lock(mutex_);
  sql::Rows row = connection_.query(
      "SELECT config FROM problems JOIN masks ON hash = mask_hash JOIN winners ON problem = id "
      "WHERE operation = ? AND arch = ? AND batch = ? AND block_rows = ? AND block_cols = ? AND "
      "time_us = (SELECT min(time_us) FROM winners WHERE problem = id) GROUP BY config "
      "ORDER BY min((rows != ? OR cols != ?) + abs(blocks - ?8) / (blocks + ?8 + 1.0)) LIMIT ?9",
      key.operation, key.arch, key.batch, mask.block().rows, mask.block().cols, mask.shape().rows,
      mask.shape().cols, mask.blocks(), limit);
  std::vector<std::string> found;
  while (row.next()) found.push_back(row.text(0));
  return found;
}

std::vector<Entry> Store::entries() {
  const std::scoped_lock lock(mutex_);
  const sql::Transaction snapshot(connection_, sql::Transaction::Kind::read);
  std::map<i64, Entry> by_id;
  sql::Rows row = connection_.query(fmt::format(
      "SELECT {}, id, rows, cols, block_rows, block_cols, blocks, coalesce(requests, 0) "
      "FROM problems JOIN problem_masks AS first ON first.problem = id AND position = 0 "
      "JOIN masks ON hash = mask LEFT JOIN misses ON misses.problem = id",
      kKeyColumns));
  while (row.next()) {
    by_id[row.integer(7)] = {.id = row.integer(7),
                             .key = read_key(row),
                             .shape = {row.integer(8), row.integer(9)},
                             .block = {row.integer(10), row.integer(11)},
                             .blocks = row.integer(12),
                             .misses = row.integer(13)};
  }
  row = connection_.query("SELECT problem, name FROM names");
  while (row.next()) by_id[row.integer(0)].names.push_back(row.text(1));
  row = connection_.query(
      fmt::format("SELECT {}, problem FROM winners ORDER BY {}", kWinnerColumns, kFastestFirst));
  while (row.next()) by_id[row.integer(9)].winners.push_back(read_winner(row));

  std::vector<Entry> found;
  for (auto& [id, entry] : by_id) {
    const bool whole = entry.id == id;
    if (whole && (!entry.winners.empty() || entry.misses > 0)) found.push_back(std::move(entry));
  }
  return found;
}

}  // namespace maskforge
