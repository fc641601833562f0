#include "cache/eviction.h"

#include <charconv>
#include <cstdlib>
#include <set>

#include "cache/rows.h"

namespace maskforge {
namespace {

// What a row takes besides its blob, with its index entries and the rows that go with it.
constexpr i64 kRowBytes = 1024;

struct Item {
  i64 id;
  i64 bytes;
};

i64 used_bytes(sql::Connection& connection) {
  return connection.integer(
      "SELECT (page_count - freelist_count) * page_size "
      "FROM pragma_page_count, pragma_freelist_count, pragma_page_size");
}

// None while all fit. Otherwise it makes some room, so that the next write need not evict again.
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
  i64 mib = 0;
  const char* const end = text.data() + text.size();
  if (std::from_chars(text.data(), end, mib).ptr != end || mib < 1 || mib > kMaxMib)
    refuse("MASKFORGE_CACHE_MIB takes a whole number from 1 to {}, not {}", kMaxMib, excerpt(text));
  return mib << 20;
}

Eviction::Eviction(sql::Connection& connection)
    : connection_(connection), limit_(guess_limit()), bytes_before_(used_bytes(connection)) {}

void Eviction::run() {
  const i64 step = limit_ / 16;
  if (used_bytes(connection_) / step <= bytes_before_ / step) return;
  evict_binaries(connection_, limit_ / 4 * 3);
  evict_misses(connection_, limit_ / 4);
}

}  // namespace maskforge
