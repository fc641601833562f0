#pragma once

#include <sys/types.h>

#include <map>
#include <set>

#include "cache/store.h"
#include "runtime/engine/miss_file.h"
#include "runtime/os/fork_guard.h"

namespace maskforge {

// The runtime's view of its databases: the writable one over the read-only ones. Nothing here
// throws because of a database. A failed read is logged and finds nothing, and writes are
// best-effort and brief.
class Databases {
 public:
  Databases(const std::filesystem::path& writable, std::span<const std::filesystem::path> read_only,
            const std::filesystem::path& miss_file = {});
  Databases(const Databases&) = delete;
  Databases& operator=(const Databases&) = delete;
  ~Databases();

  // Files stay open only until the last session ends, so no connection crosses a fork, which SQLite
  // forbids.
  class Session {
   public:
    explicit Session(Databases& databases);
    Session(const Session&) = delete;
    Session& operator=(const Session&) = delete;
    ~Session();

   private:
    ForkGuard guard_;
    Databases& databases_;
  };

  // From the first database that has current ones, else from the first that has any. Given the
  // key's operation, it revalidates another version's, and stores their new stamp if it can.
  std::vector<Winner> winners(const Key& key,
                              const std::shared_ptr<const Operation>& operation = {});
  std::optional<Binary> binary(const std::string& key);

  // The configs that gave a wrong result, crashed or hung when they were tried.
  std::set<std::string> rejected_configs(const Key& key);

  // Tuned keys of the same mask, those that differ least first.
  std::vector<Key> nearest(const Key& key);
  // Those of them that are the same problem on no particular device of the architecture. The ones
  // that were planned for up to the key's processors come first, and of those the closest.
  std::vector<Key> unmeasured_keys(const Key& key);
  // Says how the nearest record differs.
  std::string describe_nearest(const Key& key);
  // What went wrong in the last read of each database.
  std::vector<std::string> troubles();

  void record_miss(const Problem& problem, const Target& target, const std::string& name);
  // Records the miss now, if the database was busy or unwritable when it happened.
  void retry_miss(const Key& key);
  void keep(std::span<const Binary> binaries);

  // Where a tuner can write: the writable database if it is, else a temporary one, which is
  // searched from now on.
  std::filesystem::path path_for_tuning();

 private:
  struct Source {
    std::filesystem::path path;
    bool is_peer = false;
    std::unique_ptr<Store> store;
    std::string trouble;
    std::chrono::steady_clock::time_point backoff_until;
  };

  struct Miss {
    std::weak_ptr<const Operation> operation;  // only a layer that still lives can ask again
    Target target;
    std::string name;
  };

  void list_peers();
  template <class Read>
  bool read_source(Source& source, Read read);
  template <class Read>
  void for_each_store(Read read);
  template <class Write>
  bool try_write(Write write);

  const std::filesystem::path writable_;
  MissFile miss_file_;
  std::mutex mutex_;
  int sessions_ = 0;
  std::vector<Source> sources_;
  std::vector<Source> peers_;  // searched last; see peer_databases()
  std::chrono::steady_clock::time_point peers_valid_until_;
  std::multimap<Key, Miss> unrecorded_;
  std::filesystem::path temporary_folder_;
  pid_t temporary_owner_ = 0;  // a forked child leaves the folder to its parent
};

}  // namespace maskforge
