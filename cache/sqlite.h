// A thin owner of SQLite's handles. Values reach a query only as bound parameters.
#pragma once

#include <chrono>
#include <filesystem>
#include <map>
#include <memory>
#include <mutex>
#include <optional>

#include "base/basics.h"

struct sqlite3;
struct sqlite3_stmt;

namespace maskforge::sql {

// A compiled statement, which its connection keeps for the next query with the same text.
struct Statement {
  struct Finalize {
    void operator()(sqlite3_stmt* statement) const noexcept;
  };
  std::unique_ptr<sqlite3_stmt, Finalize> handle;
  bool in_use = false;
};

// The rows of one query.
class Rows {
 public:
  // Moves to the next row, if there is one.
  bool next();

  i64 integer(int column) const;
  double real(int column) const;
  std::string text(int column) const;
  Bytes blob(int column) const;
  std::optional<double> real_or_null(int column) const;

  // What `read` makes of each of the remaining rows.
  template <class Read>
  auto map(Read read) {
    std::vector<decltype(read(*this))> all;
    while (next()) all.push_back(read(*this));
    return all;
  }
  // The first column of those.
  std::vector<std::string> texts() {
    return map([](const Rows& row) { return row.text(0); });
  }

 private:
  friend class Connection;
  struct Release {
    void operator()(Statement* statement) const noexcept;
  };

  Rows(sqlite3* connection, Statement& statement);
  sqlite3_stmt* handle() const { return statement_->handle.get(); }
  void bind(i64 value);
  void bind(int value) { bind(i64{value}); }
  void bind(double value) { bind(std::optional(value)); }
  void bind(std::optional<double> value);
  void bind(std::string_view value);
  void bind(const std::string& value) { bind(std::string_view(value)); }
  void bind(const Bytes& value);

  sqlite3* connection_;
  std::unique_ptr<Statement, Release> statement_;
  int bound_ = 0;
};

class Connection {
 public:
  enum class Mode {
    read_only,  // never writes, not even to undo what a killed writer left
    existing,   // also opens a write-protected file, for reading
    create,
  };

  // `timeout` bounds each wait for a lock.
  Connection(const std::filesystem::path& path, Mode mode, std::chrono::milliseconds timeout);

  template <class... Values>
  Rows query(std::string_view text, const Values&... values) {
    Rows rows(handle_.get(), idle_statement(text));
    (rows.bind(values), ...);
    return rows;
  }

  template <class... Values>
  void run(std::string_view text, const Values&... values) {
    Rows rows = query(text, values...);
    while (rows.next()) continue;
  }

  // The first column of the first row, which must exist.
  template <class... Values>
  i64 integer(std::string_view text, const Values&... values) {
    Rows rows = query(text, values...);
    if (!rows.next()) fail("no result for {}", excerpt(text));
    return rows.integer(0);
  }

  void run_script(const char* statements);

 private:
  friend class Transaction;
  struct Close {
    void operator()(sqlite3* handle) const noexcept;
  };

  Statement& idle_statement(std::string_view text);

  std::mutex mutex_;
  std::unique_ptr<sqlite3, Close> handle_;
  std::multimap<std::string, Statement, std::less<>> statements_;
};

// Rolls back unless committed. While it lives, other threads wait for the connection.
class Transaction {
 public:
  enum class Kind { read, write };
  Transaction(Connection& connection, Kind kind);
  Transaction(const Transaction&) = delete;
  Transaction& operator=(const Transaction&) = delete;
  ~Transaction();
  void commit();

 private:
  Connection& connection_;
  std::scoped_lock<std::mutex> lock_;
};

// As GLOB does in a query.
bool matches_glob(const std::string& pattern, const std::string& text);

const char* library_version();

}  // namespace maskforge::sql
