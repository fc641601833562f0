#include "cache/sqlite.h"

#include <sqlite3.h>

namespace maskforge::sql {
namespace {

// A file that is no database, or cannot be opened or written, is the caller's to fix.
[[noreturn]] void raise(sqlite3* connection, std::string_view path) {
  const int code = sqlite3_errcode(connection) & 0xff;
  const std::string message =
      fmt::format("database {}: {}", printable(path), sqlite3_errmsg(connection));
  if (code == SQLITE_NOTADB || code == SQLITE_CANTOPEN || code == SQLITE_READONLY ||
      code == SQLITE_CORRUPT) {
    throw InputError(message);
  }
  throw Error(message);
}

void check(int status, sqlite3* connection) {
  if (status != SQLITE_OK) raise(connection, sqlite3_db_filename(connection, "main"));
}

}  // namespace

void Rows::Finalize::operator()(sqlite3_stmt* handle) const noexcept { sqlite3_finalize(handle); }

Rows::Rows(sqlite3* connection, std::string_view query) : connection_(connection) {
  sqlite3_stmt* handle = nullptr;
  check(sqlite3_prepare_v2(connection, query.data(), static_cast<int>(query.size()), &handle,
                           nullptr),
        connection);
  statement_.reset(handle);
}

void Rows::bind(i64 value) {
  check(sqlite3_bind_int64(statement_.get(), ++bound_, value), connection_);
}

void Rows::bind(double value) {
  check(sqlite3_bind_double(statement_.get(), ++bound_, value), connection_);
}

void Rows::bind(std::optional<double> value) {
  if (value) return bind(*value);
  check(sqlite3_bind_null(statement_.get(), ++bound_), connection_);
}

// SQLite takes a null pointer for NULL, so empty values point somewhere.
void Rows::bind(std::string_view value) {
  check(sqlite3_bind_text64(statement_.get(), ++bound_, value.empty() ? "" : value.data(),
                            value.size(), SQLITE_TRANSIENT, SQLITE_UTF8),
        connection_);
}

void Rows::bind(const Bytes& value) {
  const void* const data = value.empty() ? static_cast<const void*>("") : value.data();
  check(sqlite3_bind_blob64(statement_.get(), ++bound_, data, value.size(), SQLITE_TRANSIENT),
        connection_);
}

bool Rows::next() {
  const int status = sqlite3_step(statement_.get());
  if (status != SQLITE_ROW && status != SQLITE_DONE) check(status, connection_);
  return status == SQLITE_ROW;
}

i64 Rows::integer(int column) const { return sqlite3_column_int64(statement_.get(), column); }

double Rows::real(int column) const { return sqlite3_column_double(statement_.get(), column); }

std::string Rows::text(int column) const { return std::string(text_of(blob(column))); }

Bytes Rows::blob(int column) const {
  const auto* data =
      static_cast<const std::uint8_t*>(sqlite3_column_blob(statement_.get(), column));
  return {data, data + sqlite3_column_bytes(statement_.get(), column)};
}

std::optional<double> Rows::real_or_null(int column) const {
  if (sqlite3_column_type(statement_.get(), column) == SQLITE_NULL) return std::nullopt;
  return real(column);
}

void Connection::Close::operator()(sqlite3* handle) const noexcept { sqlite3_close_v2(handle); }

Connection::Connection(const std::filesystem::path& path, bool create,
                       std::chrono::milliseconds patience) {
  // An absolute path cannot be taken for a URI or for ":memory:". Even a reader asks to write,
  // since it may have to roll back the journal of a writer that was killed.
  sqlite3* handle = nullptr;
  const int status =
      sqlite3_open_v2(std::filesystem::absolute(path).c_str(), &handle,
                      SQLITE_OPEN_READWRITE | (create ? SQLITE_OPEN_CREATE : 0), nullptr);
  handle_.reset(handle);
  if (status != SQLITE_OK) raise(handle, path.string());
  sqlite3_busy_timeout(handle, static_cast<int>(patience.count()));
}

void Connection::run_script(const char* statements) {
  check(sqlite3_exec(handle_.get(), statements, nullptr, nullptr, nullptr), handle_.get());
}

// A writer takes its lock at the start: SQLite does not wait when a reader turns into a writer.
Transaction::Transaction(Connection& connection, Kind kind) : connection_(connection) {
  connection.run_script(kind == Kind::write ? "BEGIN IMMEDIATE" : "BEGIN");
}

Transaction::~Transaction() {
  sqlite3* const handle = connection_.handle_.get();
  if (sqlite3_get_autocommit(handle) == 0)
    sqlite3_exec(handle, "ROLLBACK", nullptr, nullptr, nullptr);
}

void Transaction::commit() { connection_.run_script("COMMIT"); }

const char* library_version() { return sqlite3_libversion(); }

}  // namespace maskforge::sql
