// Ties a rollback journal to its database. SQLite pairs the two by name alone, so the journal of a
// killed writer would be played into any file that later takes that name.
//
// Each commit therefore copies its journal's random nonce into the database's schema cookie. A
// journal belongs to a file that has that stamp, or the one of the journal's copy of page 1.
// The offsets are those of https://www.sqlite.org/fileformat2.html.
#pragma once

#include <chrono>
#include <filesystem>
#include <optional>

#include "base/basics.h"

struct sqlite3;

namespace maskforge::sql {

// The pragma that sets a stamp takes no larger number.
constexpr u32 kLargestStamp = 0x7fffffff;

std::filesystem::path journal_path(sqlite3* connection);

// For the write transaction that is under way. Absent if it has changed nothing.
std::optional<u32> stamp_for_commit(sqlite3* connection);

// Removes the journal of another file. It must run before the connection's first statement.
void discard_foreign_journal(sqlite3* connection, std::chrono::milliseconds timeout);

}  // namespace maskforge::sql
