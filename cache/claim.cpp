#include "cache/claim.h"

#include <fcntl.h>

#include <mutex>
#include <set>

#include "base/files.h"
#include "cache/rows.h"

namespace maskforge {
namespace {

// Closing any descriptor of a database would drop all of SQLite's locks on it in this process, so
// there is one for each file, and it stays open. Its locks do not keep threads apart; `held` does.
struct Registry {
  std::mutex mutex;
  std::map<FileId, int> files;
  std::set<std::pair<int, i64>> held;
};

Registry& registry() {
  static Registry instance;
  return instance;
}

// Far past the end of any file, and past the bytes that SQLite locks.
i64 byte_for(const Key& key) {
  return (i64{1} << 62) + std::stoll(checksum(key).substr(0, 15), nullptr, 16);
}

// Unlike a process's lock, one of the open file outlasts SQLite's unlocking of the whole file.
bool set_lock(int file, i64 byte, short type) {
  struct flock range {
    .l_type = type, .l_whence = SEEK_SET, .l_start = byte, .l_len = 1
  };
  return ::fcntl(file, F_OFD_SETLK, &range) == 0;
}

}  // namespace

std::unique_ptr<Claim> Claim::take(const std::filesystem::path& database, const Key& key) {
  const auto give_up = [&] {
    fail("database {}: cannot claim a job: {}", shown(database), system_error_text());
  };
  Registry& all = registry();
  const std::scoped_lock lock(all.mutex);
  const std::optional<FileId> id = FileId::of(database);
  if (!id) give_up();
  if (!all.files.contains(*id)) {
    const int opened = ::open(database.c_str(), O_RDWR | O_CLOEXEC);
    if (opened < 0) give_up();
    all.files[*id] = opened;
  }
  const int file = all.files[*id];
  const i64 byte = byte_for(key);
  if (all.held.contains({file, byte})) return nullptr;
  if (!set_lock(file, byte, F_WRLCK)) {
    if (errno != EAGAIN && errno != EACCES) give_up();
    return nullptr;
  }
  all.held.insert({file, byte});
  return std::unique_ptr<Claim>(new Claim(file, byte));
}

Claim::~Claim() {
  const std::scoped_lock lock(registry().mutex);
  set_lock(file_, byte_, F_UNLCK);
  registry().held.erase({file_, byte_});
}

}  // namespace maskforge
