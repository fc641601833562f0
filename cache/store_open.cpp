#include <cstdlib>

#include "cache/schema.h"
#include "cache/store.h"

namespace maskforge {
namespace fs = std::filesystem;
namespace {

fs::path from_environment(const char* name) {
  const char* const value = std::getenv(name);
  return value == nullptr ? "" : value;
}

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

fs::path database_path(const fs::path& given) {
  if (!given.empty()) return fs::absolute(given);
  const fs::path named = from_environment("MASKFORGE_DB");
  if (!named.empty()) return fs::absolute(named);
  fs::path cache = from_environment("XDG_CACHE_HOME");
  if (!cache.is_absolute()) cache = from_environment("HOME") / ".cache";
  return fs::absolute(cache / "maskforge" / "kernels.db");
}

std::unique_ptr<Store> Store::open_to_write(const fs::path& path,
                                            std::chrono::milliseconds patience) {
  if (!check_file(path)) {
    std::error_code error;
    fs::create_directories(fs::absolute(path).parent_path(), error);
    if (error)
      refuse("database {}: cannot make its folder: {}", printable(path.string()), error.message());
  }
  sql::Connection connection(path, true, patience);
  ensure_schema(connection, path);
  return std::unique_ptr<Store>(new Store(std::move(connection)));
}

std::unique_ptr<Store> Store::open_to_read(const fs::path& path,
                                           std::chrono::milliseconds patience) {
  if (!check_file(path)) return nullptr;
  sql::Connection connection(path, false, patience);
  if (!has_schema(connection, path)) return nullptr;
  connection.run("PRAGMA query_only = ON");
  return std::unique_ptr<Store>(new Store(std::move(connection)));
}

void Store::check_writable() {
  const std::scoped_lock lock(mutex_);
  const sql::Transaction rolled_back(connection_, sql::Transaction::Kind::write);
  connection_.run(fmt::format("PRAGMA user_version = {}", kSchemaVersion));
}

}  // namespace maskforge
