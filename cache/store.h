#pragma once

#include <mutex>

#include "cache/records.h"
#include "cache/sqlite.h"

namespace maskforge {

// `given`, else $MASKFORGE_DB, else maskforge/kernels.db in the XDG cache folder.
std::filesystem::path database_path(const std::filesystem::path& given);

// One database file. Any thread may call any method, and no record is ever half written.
class Store {
 public:
  static constexpr std::chrono::milliseconds kPatience{60'000};

  // Creates the file and its folder if need be.
  static std::unique_ptr<Store> open_to_write(const std::filesystem::path& path,
                                              std::chrono::milliseconds patience = kPatience);
  // Null if the file is missing or still empty.
  static std::unique_ptr<Store> open_to_read(const std::filesystem::path& path,
                                             std::chrono::milliseconds patience = kPatience);

  // Refuses a database that cannot be written, and changes nothing.
  void check_writable();

  // Fastest first.
  std::vector<Winner> winners(const Key& key);
  // Absent if it is missing or does not match its checksum.
  std::optional<Binary> binary(const std::string& key);
  std::vector<Trial> trials(const Key& key, const std::string& generator);
  std::vector<Mask> masks(const Key& key);

  // The keys that have winners for a mask.
  std::vector<Key> tuned_keys(const std::string& mask_hash);
  // The configs that won for masks of this block shape, those of like shape and density first.
  std::vector<std::string> similar_configs(const Key& key, const Mask& mask, int limit);
  // All problems with a winner or a miss, oldest first.
  std::vector<Entry> entries();

  // Replaces the problem's winners, and forgets its misses.
  void put_winners(const Problem& problem, const Target& target, std::span<const Winner> winners,
                   std::span<const Binary> binaries);
  void put_trials(const Problem& problem, const Target& target, const std::string& generator,
                  std::span<const Trial> trials);
  void put_binaries(std::span<const Binary> binaries);
  // Changes nothing if the problem has these names already.
  void put_names(const Key& key, std::span<const std::string> names);
  void put_miss(const Problem& problem, const Target& target, const std::string& name);

 private:
  explicit Store(sql::Connection connection) : connection_(std::move(connection)) {}

  std::mutex mutex_;
  sql::Connection connection_;
};

}  // namespace maskforge
