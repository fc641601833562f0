#pragma once

#include "cache/sqlite.h"

namespace maskforge {

constexpr int kSchemaVersion = 1;

// Whether the file has its tables yet. Refuses another program's file and a newer version's.
bool has_schema(sql::Connection& connection, const std::filesystem::path& path);

// Safe when many processes start on one empty file.
void ensure_schema(sql::Connection& connection, const std::filesystem::path& path);

// A file gets this table with its first winner that needs it. Every version passes over tables that
// it does not know, so the format stays the same.
bool has_energy_table(sql::Connection& connection);
void ensure_energy_table(sql::Connection& connection);

}  // namespace maskforge
