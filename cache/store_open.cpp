#include <sys/stat.h>

#include "cache/schema.h"
#include "cache/store.h"

namespace maskforge {
namespace fs = std::filesystem;
namespace {

// Returns whether the file exists. SQLite takes any file of one byte for an empty database, and
// would overwrite it.
bool check_file(const fs::path& path) {
  std::error_code error;
  const fs::file_status status = fs::status(path, error);
  if (status.type() == fs::file_type::not_found) return false;
  if (error) refuse("database {}: {}", printable(path.string()), error.message());
  if (!fs::is_regular_file(status) || fs::file_size(path, error) == 1) {
    refuse("database {}: {} is not a database", printable(path.string()),
           fs::is_directory(status) ? "a folder" : "file");
  }
  return true;
}

}  // namespace

std::optional<FileId> FileId::of(const fs::path& path) {
  struct stat status {};
  if (::stat(path.c_str(), &status) != 0) return std::nullopt;
  return FileId{status.st_dev, status.st_ino};
}

std::unique_ptr<Store> Store::open_to_write(const fs::path& path,
                                            std::chrono::milliseconds timeout) {
  if (!check_file(path)) {
    std::error_code error;
    fs::create_directories(fs::absolute(path).parent_path(), error);
    if (error)
      refuse("database {}: cannot make its folder: {}", printable(path.string()), error.message());
  }
  std::unique_ptr<Store> store(new Store(path, Mode::create, timeout));
  ensure_schema(store->connection_, path);
  return store;
}

// Even a reader asks to write, since it may have to undo what a killed writer left.
std::unique_ptr<Store> Store::open_to_read(const fs::path& path,
                                           std::chrono::milliseconds timeout) {
  return open_reader(path, Mode::existing, timeout);
}

std::unique_ptr<Store> Store::open_peer(const fs::path& path, std::chrono::milliseconds timeout) {
  return open_reader(path, Mode::read_only, timeout);
}

std::unique_ptr<Store> Store::open_reader(const fs::path& path, Mode mode,
                                          std::chrono::milliseconds timeout) {
  if (!check_file(path)) return nullptr;
  std::unique_ptr<Store> store(new Store(path, mode, timeout));
  if (!has_schema(store->connection_, path)) return nullptr;
  store->connection_.run_script("PRAGMA query_only = ON");
  return store;
}

// The file is identified first, so one that is replaced meanwhile never passes for the one in use.
Store::Store(const fs::path& path, Mode mode, std::chrono::milliseconds timeout)
    : path_(path), file_(FileId::of(path)), connection_(path, mode, timeout) {
  if (!file_) file_ = FileId::of(path);
}

bool Store::is_replaced() const { return FileId::of(path_) != file_; }

void Store::check_writable() {
  const std::scoped_lock lock(mutex_);
  const sql::Transaction rolled_back(connection_, sql::Transaction::Kind::write);
  connection_.run(fmt::format("PRAGMA user_version = {}", kSchemaVersion));
}

}  // namespace maskforge
