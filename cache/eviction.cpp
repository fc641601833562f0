#include "cache/eviction.h"

#include <cstdlib>
#include <set>

#include "base/fields.h"
#include "cache/rows.h"

namespace maskforge {
namespace {

// What a row takes besides its blob, with its index entries and the rows that go with it.
constexpr i64 kRowBytes = 1024;

struct Item {
  i64 id;
  i64 bytes;
};

// None while all fit. Otherwise it frees some space, so that the next write need not evict again.
std::span<const Item> excess(std::span<const Item> newest_first, i64 limit) {
  i64 bytes = 0;
  std::size_t kept = 0;
  for (const Item& item : newest_first) {
    bytes += item.bytes;
    if (bytes <= limit / 4 * 3) ++kept;
  }
  return newest_first.subspan(bytes > limit ? kept : newest_first.size());
}

void evict_binaries(sql::Connection& connection, i64 limit) {
  const std::set<std::string> needed = winners_binaries(connection);
  std::vector<Item> guesses;
  for (sql::Rows row =
           connection.query("SELECT rowid, key, length(code) FROM binaries ORDER BY rowid DESC");
       row.next();) {
    if (!needed.contains(row.text(1)))
      guesses.push_back({row.integer(0), row.integer(2) + kRowBytes});
  }
  for (const Item& old : excess(guesses, limit))
    connection.run("DELETE FROM binaries WHERE rowid = ?", old.id);
}

// A mask counts for the newest miss that has it.
std::vector<Item> read_misses(sql::Connection& connection) {
  std::vector<Item> misses;
  std::set<std::string> counted;
  for (sql::Rows row = connection.query(
           "SELECT problem, (SELECT sum(length(name) + 16) FROM names WHERE problem = "
           "misses.problem) FROM misses ORDER BY last_at DESC, problem DESC");
       row.next();) {
    Item& miss = misses.emplace_back(Item{row.integer(0), row.integer(1) + kRowBytes});
    for (sql::Rows mask = connection.query(
             "SELECT hash, length(pattern) FROM problem_masks JOIN masks ON hash = mask "
             "WHERE problem = ?",
             miss.id);
         mask.next();) {
      if (counted.insert(mask.text(0)).second) miss.bytes += mask.integer(1);
    }
  }
  return misses;
}

void evict_misses(sql::Connection& connection, i64 limit) {
  const std::vector<Item> misses = read_misses(connection);
  const std::span<const Item> old = excess(misses, limit);
  for (const Item& miss : old) connection.run("DELETE FROM misses WHERE problem = ?", miss.id);
  if (!old.empty()) delete_empty_problems(connection);
}

}  // namespace

i64 guess_limit() {
  constexpr i64 kMaxMib = i64{1} << 30;
  const char* const variable = std::getenv("MASKFORGE_CACHE_MIB");
  const std::string_view text = variable == nullptr || *variable == '\0' ? "256" : variable;
  return parse_integer("MASKFORGE_CACHE_MIB", text, 1, kMaxMib) << 20;
}

i64 used_bytes(sql::Connection& connection) {
  return connection.integer(
      "SELECT (page_count - freelist_count) * page_size "
      "FROM pragma_page_count, pragma_freelist_count, pragma_page_size");
}

void evict_if_grown(sql::Connection& connection, i64 bytes_before) {
  const i64 limit = guess_limit();
  const i64 step = limit / 16;
  if (used_bytes(connection) / step <= bytes_before / step) return;
  evict_binaries(connection, limit / 4 * 3);
  evict_misses(connection, limit / 4);
}

}  // namespace maskforge
