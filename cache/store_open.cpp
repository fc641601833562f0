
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
  if (error) refuse("database {}: {}", shown(path), error.message());
  if (!fs::is_regular_file(status) || fs::file_size(path, error) == 1) {
    refuse("database {}: {} is not a database", shown(path),
           fs::is_directory(status) ? "a folder" : "file");
  }
  return true;
}

}  // namespace

std::unique_ptr<Store> Store::open_to_write(const fs::path& path,
                                            std::chrono::milliseconds timeout) {
  if (!check_file(path)) {
    std::error_code error;
    fs::create_directories(fs::absolute(path).parent_path(), error);
    if (error) refuse("database {}: cannot make its folder: {}", shown(path), error.message());
  }
  std::unique_ptr<Store> store(new Store(path, Mode::create, timeout));
  ensure_schema(store->connection_, path);
  return store;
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
  const auto rolled_back = begin_write();
  connection_.run(fmt::format("PRAGMA user_version = {}", kSchemaVersion));
}

}  // namespace maskforge
