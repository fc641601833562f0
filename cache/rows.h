// What the store's readers and writers must agree on. The caller holds the transaction.
#pragma once

#include <set>

#include "cache/store.h"

namespace maskforge {

// 0 if the database does not know the key.
i64 problem_id(sql::Connection& connection, const Key& key);

// Checksums cover the keys too, so that content under the wrong key is noticed. They are part of
// the file's format.
std::string checksum(const Key& key);
std::string checksum(const Binary& binary);
std::string checksum(const Key& key, const Winner& winner);

// A winner's binaries as one column.
std::string join_keys(std::span<const std::string> keys);
std::vector<std::string> split_keys(const std::string& text);

std::vector<std::string> read_names(sql::Connection& connection, i64 problem);
std::optional<Miss> read_miss(sql::Connection& connection, i64 problem);
std::optional<Binary> read_binary(sql::Connection& connection, const std::string& key);
// The record's winners and binaries, or else its damage.
Record read_whole_winners(sql::Connection& connection, i64 problem, const Key& key);
// Also those that have neither a winner nor a miss.
std::vector<Entry> read_entries(sql::Connection& connection, const Filter& filter);

// The keys of the binaries that winners name.
std::set<std::string> winners_binaries(sql::Connection& connection);
// Removes the problems that have no winner, trial or miss, and all that only they refer to.
void delete_empty_problems(sql::Connection& connection);

}  // namespace maskforge
