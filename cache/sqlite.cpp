#include "cache/sqlite.h"

#include <sqlite3.h>

#include <cerrno>

#include "base/files.h"
#include "cache/journal.h"

namespace maskforge::sql {
namespace {

// SQLite's own words hide the commonest causes.
std::string cause_of(sqlite3* connection) {
  const int last_error = errno;
  const int code = sqlite3_extended_errcode(connection);
  std::error_code ignored;
  if ((code == SQLITE_READONLY_ROLLBACK || code == SQLITE_IOERR_DELETE ||
       code == SQLITE_CANTOPEN) &&
      std::filesystem::exists(journal_path(connection), ignored)) {
    return fmt::format(
        "a killed writer left the journal {}, and undoing its write takes the right to write both "
        "files and their folder; run 'maskforge db verify' on the database with that right",
        shown(journal_path(connection)));
  }
  if (code == SQLITE_READONLY_DBMOVED) return "it was replaced or removed while it was in use";
  if (code == SQLITE_READONLY_DIRECTORY) return "its folder is read-only";
  if (code == SQLITE_READONLY) return "it is read-only";
  // SQLite does not keep the errno of a write that failed in a commit.
  const bool no_room = code == SQLITE_IOERR_WRITE && (last_error == EFBIG || last_error == EDQUOT);
  const int system_error = no_room ? last_error : sqlite3_system_errno(connection);
  if (((code & 0xff) == SQLITE_IOERR || (code & 0xff) == SQLITE_CANTOPEN) && system_error != 0) {
    return fmt::format("{}: {}", sqlite3_errmsg(connection),
                       std::generic_category().message(system_error));
  }
  return printable(sqlite3_errmsg(connection));
}

// A file that is no database, or cannot be opened or written, is the caller's to fix.
[[noreturn]] void raise(sqlite3* connection, std::string_view path) {
  const int code = sqlite3_errcode(connection) & 0xff;
  const std::string message = fmt::format("database {}: {}", printable(path), cause_of(connection));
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

void Statement::Finalize::operator()(sqlite3_stmt* statement) const noexcept {
  sqlite3_finalize(statement);
}

// A statement holds its lock on the file until it is reset.
void Rows::Release::operator()(Statement* statement) const noexcept {
  sqlite3_reset(statement->handle.get());
  sqlite3_clear_bindings(statement->handle.get());
  statement->in_use = false;
}

Rows::Rows(sqlite3* connection, Statement& statement)
    : connection_(connection), statement_(&statement) {
  statement.in_use = true;
}

void Rows::bind(i64 value) { check(sqlite3_bind_int64(handle(), ++bound_, value), connection_); }

void Rows::bind(std::optional<double> value) {
  ++bound_;
  check(value ? sqlite3_bind_double(handle(), bound_, *value) : sqlite3_bind_null(handle(), bound_),
        connection_);
}

// SQLite takes a null pointer for NULL, so empty values point somewhere.
void Rows::bind(std::string_view value) {
  check(sqlite3_bind_text64(handle(), ++bound_, value.empty() ? "" : value.data(), value.size(),
                            SQLITE_TRANSIENT, SQLITE_UTF8),
        connection_);
}

void Rows::bind(const Bytes& value) {
  const void* const data = value.empty() ? static_cast<const void*>("") : value.data();
  check(sqlite3_bind_blob64(handle(), ++bound_, data, value.size(), SQLITE_TRANSIENT), connection_);
}

bool Rows::next() {
  const int status = sqlite3_step(handle());
  if (status != SQLITE_ROW && status != SQLITE_DONE) check(status, connection_);
  return status == SQLITE_ROW;
}

i64 Rows::integer(int column) const { return sqlite3_column_int64(handle(), column); }

double Rows::real(int column) const { return sqlite3_column_double(handle(), column); }

std::string Rows::text(int column) const {
  const auto* data = static_cast<const char*>(sqlite3_column_blob(handle(), column));
  return {data, data + sqlite3_column_bytes(handle(), column)};
}

Bytes Rows::blob(int column) const {
  const auto* data = static_cast<const std::uint8_t*>(sqlite3_column_blob(handle(), column));
  return {data, data + sqlite3_column_bytes(handle(), column)};
}

std::optional<double> Rows::real_or_null(int column) const {
  if (sqlite3_column_type(handle(), column) == SQLITE_NULL) return std::nullopt;
  return real(column);
}

void Connection::Close::operator()(sqlite3* handle) const noexcept { sqlite3_close_v2(handle); }

Connection::Connection(const std::filesystem::path& path, Mode mode,
                       std::chrono::milliseconds timeout) {
  const int flags = (mode == Mode::read_only ? SQLITE_OPEN_READONLY : SQLITE_OPEN_READWRITE) |
                    (mode == Mode::create ? SQLITE_OPEN_CREATE : 0);
  // An absolute path cannot be taken for a URI or for ":memory:".
  sqlite3* handle = nullptr;
  const int status =
      sqlite3_open_v2(std::filesystem::absolute(path).c_str(), &handle, flags, nullptr);
  handle_.reset(handle);
  if (status != SQLITE_OK) raise(handle, path.string());
  sqlite3_busy_timeout(handle, static_cast<int>(timeout.count()));
  discard_foreign_journal(handle, timeout);
}

Statement& Connection::idle_statement(std::string_view text) {
  for (auto [each, end] = statements_.equal_range(text); each != end; ++each) {
    if (!each->second.in_use) return each->second;
  }
  sqlite3_stmt* compiled = nullptr;
  check(sqlite3_prepare_v2(handle_.get(), text.data(), static_cast<int>(text.size()), &compiled,
                           nullptr),
        handle_.get());
  Statement statement;
  statement.handle.reset(compiled);
  return statements_.emplace(text, std::move(statement))->second;
}

void Connection::run_script(const char* statements) {
  check(sqlite3_exec(handle_.get(), statements, nullptr, nullptr, nullptr), handle_.get());
}

// A writer takes its lock at the start: SQLite does not wait when a reader turns into a writer.
Transaction::Transaction(Connection& connection, Kind kind)
    : connection_(connection), lock_(connection.mutex_) {
  connection.run_script(kind == Kind::write ? "BEGIN IMMEDIATE" : "BEGIN");
}

Transaction::~Transaction() {
  sqlite3* const handle = connection_.handle_.get();
  if (sqlite3_get_autocommit(handle) == 0)
    sqlite3_exec(handle, "ROLLBACK", nullptr, nullptr, nullptr);
}

void Transaction::commit() {
  if (const std::optional<u32> stamp = stamp_for_commit(connection_.handle_.get()))
    connection_.run_script(fmt::format("PRAGMA schema_version = {}", *stamp).c_str());
  connection_.run_script("COMMIT");
}

bool matches_glob(const std::string& pattern, const std::string& text) {
  return sqlite3_strglob(pattern.c_str(), text.c_str()) == 0;
}

const char* library_version() { return sqlite3_libversion(); }

}  // namespace maskforge::sql
