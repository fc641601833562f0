#include "cache/journal.h"

#include <sqlite3.h>
#include <unistd.h>

#include <array>
#include <fstream>
#include <thread>

#include "base/files.h"

namespace maskforge::sql {
namespace {

namespace fs = std::filesystem;

// The start of a database or of a journal.
using Header = std::array<char, 44>;

u32 word_at(const Header& header, int offset) {
  u32 word = 0;
  for (int i = 0; i < 4; ++i) word = word << 8 | static_cast<std::uint8_t>(header.at(offset + i));
  return word;
}

struct Version {
  u32 commits = 0;
  u32 stamp = 0;

  static Version of(const Header& database) {
    return {word_at(database, 24), word_at(database, 40)};
  }
};

class Journal {
 public:
  explicit Journal(const fs::path& path) : file_(path, std::ios::binary), header_(read(0)) {}

  bool is_readable() const { return file_.is_open(); }
  // SQLite writes the magic number just before it first changes the database.
  bool is_hot() const { return header_ && (*header_)[0] != 0; }

  std::optional<u32> stamp() const {
    return header_ ? std::optional(word_at(*header_, 12) & kLargestStamp) : std::nullopt;
  }

  // When in doubt it does, since a file that was half written needs it.
  bool belongs_to(Version file) {
    if (file.stamp == stamp()) return true;
    const std::optional<Version> before = version_before();
    // VACUUM and other programs do not stamp, and count each change of the schema in the cookie.
    constexpr u32 kSchemaChanges = 1024;
    return !before ||
           (file.commits - before->commits <= 1 && file.stamp - before->stamp < kSchemaChanges);
  }

 private:
  std::optional<Header> read(i64 offset) {
    Header bytes{};
    file_.seekg(offset).read(bytes.data(), bytes.size());
    return file_ ? std::optional(bytes) : std::nullopt;
  }

  // A record is a page's number, its old content and a checksum.
  std::optional<Version> version_before() {
    const Header header = header_.value_or(Header());
    const u32 records = word_at(header, 8);
    const u32 pages_before = word_at(header, 16);
    const i64 first_record = word_at(header, 20);
    const i64 record_bytes = i64{word_at(header, 24)} + 8;
    if (pages_before == 0) return Version();
    for (i64 i = 0; i < records; ++i) {
      const std::optional<Header> record = read(first_record + i * record_bytes);
      if (!record) break;
      if (word_at(*record, 0) != 1) continue;
      const std::optional<Header> page = read(first_record + i * record_bytes + 4);
      if (page) return Version::of(*page);
    }
    return std::nullopt;
  }

  std::ifstream file_;
  std::optional<Header> header_;
};

// The database, through SQLite's own descriptor: closing another would drop this process's locks.
class LockedFile {
 public:
  explicit LockedFile(sqlite3* connection) {
    sqlite3_file_control(connection, "main", SQLITE_FCNTL_FILE_POINTER, static_cast<void*>(&file_));
  }
  LockedFile(const LockedFile&) = delete;
  LockedFile& operator=(const LockedFile&) = delete;
  ~LockedFile() { file_->pMethods->xUnlock(file_, SQLITE_LOCK_NONE); }

  int lock(int level) { return file_->pMethods->xLock(file_, level); }

  std::optional<Version> version() {
    Header header{};
    const int status = file_->pMethods->xRead(file_, header.data(), sizeof header, 0);
    return status == SQLITE_OK ? std::optional(Version::of(header)) : std::nullopt;
  }

 private:
  sqlite3_file* file_ = nullptr;
};

fs::path database_of(sqlite3* connection) { return sqlite3_db_filename(connection, "main"); }

// False if it must wait for a lock. Under the shared lock the database cannot change, and under
// the reserved one it has no writer whose journal this could be.
bool try_discard(sqlite3* connection, const fs::path& path) {
  LockedFile database(connection);
  if (const int status = database.lock(SQLITE_LOCK_SHARED); status != SQLITE_OK)
    return status != SQLITE_BUSY;
  Journal journal(path);
  const std::optional<Version> version = database.version();
  if (!version || !journal.is_readable()) return true;
  if (journal.is_hot() && journal.belongs_to(*version)) return true;
  // One that is not hot yet may be that of a living writer of the file that was replaced.
  if (database.lock(SQLITE_LOCK_RESERVED) != SQLITE_OK) return !journal.is_hot();
  if (::unlink(path.c_str()) != 0 && errno != ENOENT && journal.is_hot()) {
    const std::string cause = system_error_text();
    refuse("database {}: {} is the journal of a file that was replaced; remove it ({})",
           shown(database_of(connection)), shown(path), cause);
  }
  return true;
}

}  // namespace

fs::path journal_path(sqlite3* connection) {
  const char* const database = sqlite3_db_filename(connection, "main");
  return database == nullptr ? "" : std::string(database) + "-journal";
}

std::optional<u32> stamp_for_commit(sqlite3* connection) {
  return Journal(journal_path(connection)).stamp();
}

void discard_foreign_journal(sqlite3* connection, std::chrono::milliseconds timeout) {
  const fs::path path = journal_path(connection);
  if (sqlite3_db_readonly(connection, "main") != 0) return;  // it plays no journal
  const auto deadline = std::chrono::steady_clock::now() + timeout;
  while (::access(path.c_str(), F_OK) == 0 && !try_discard(connection, path)) {
    if (std::chrono::steady_clock::now() > deadline)
      fail("database {}: database is locked", shown(database_of(connection)));
    std::this_thread::sleep_for(std::chrono::milliseconds(2));
  }
}

}  // namespace maskforge::sql
