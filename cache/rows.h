// What the store's readers and writers must agree on.
#pragma once

#include "cache/records.h"
#include "cache/sqlite.h"

namespace maskforge {

// 0 if the database does not know the key.
i64 problem_id(sql::Connection& connection, const Key& key);

// Checksums cover the keys too, so that content under the wrong key is noticed.
std::string checksum(const Binary& binary);
std::string checksum(const Key& key, const Winner& winner);

// A winner's binaries as one column.
std::string join_keys(std::span<const std::string> keys);
std::vector<std::string> split_keys(const std::string& text);

}  // namespace maskforge
