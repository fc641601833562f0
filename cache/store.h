#pragma once

#include <functional>

#include "base/files.h"
#include "cache/location.h"
#include "cache/records.h"
#include "cache/sqlite.h"

namespace maskforge {

// Selects problems. An empty field matches all.
struct Filter {
  std::string name;    // of a layer, or a pattern with * and ?
  std::string mask;    // the start of the hash
  std::string device;  // whole words of its name, an architecture, "cpu" or "cuda"
  std::string operation;
  i64 id = 0;

  bool matches_name(const std::string& layer) const {
    return name.empty() || name == layer || sql::matches_glob(name, layer);
  }
};

struct Miss {
  i64 requests = 0;
  std::string first_at;
  std::string last_at;
};

// All that a database holds on one problem.
struct Record {
  Key key;
  std::vector<Mask> masks;  // none if one is damaged
  std::vector<std::string> names;
  std::vector<Winner> winners;  // none if one of them, or a binary of theirs, is damaged
  std::vector<Binary> binaries;
  std::vector<Trial> trials;
  std::optional<Miss> miss;
  std::string damage;  // why masks or winners were left out
};

struct Counts {
  i64 masks = 0;
  i64 problems = 0;
  i64 winners = 0;
  i64 trials = 0;
  i64 misses = 0;
  i64 binaries = 0;
  i64 binary_bytes = 0;
};

// One database file. Any thread may call any method, and no record is ever half written.
class Store {
 public:
  static constexpr std::chrono::milliseconds kLockTimeout{60'000};

  // Creates the file and its folder if need be.
  static std::unique_ptr<Store> open_to_write(const std::filesystem::path& path,
                                              std::chrono::milliseconds timeout = kLockTimeout);
  // Null if the file is missing or still empty.
  // Even a reader asks to write, since it may have to undo what a killed writer left.
  static std::unique_ptr<Store> open_to_read(const std::filesystem::path& path,
                                             std::chrono::milliseconds timeout = kLockTimeout) {
    return open_reader(path, Mode::existing, timeout);
  }
  // The same for a file that another machine writes, whose journal only that one may undo.
  static std::unique_ptr<Store> open_peer(const std::filesystem::path& path,
                                          std::chrono::milliseconds timeout) {
    return open_reader(path, Mode::read_only, timeout);
  }

  const std::filesystem::path& path() const { return path_; }
  // Whether the path has come to name another file, or none.
  bool is_replaced() const;
  // Refuses a database that cannot be written, and changes nothing.
  void check_writable();
  // Marks a file that nobody else has open as an export. Any later write takes the mark away.
  void seal();
  bool is_sealed();

  // Best first.
  std::vector<Winner> winners(const Key& key);
  // Absent if it is missing or does not match its checksum.
  std::optional<Binary> binary(const std::string& key);
  // Without a `generator`, those of every version.
  std::vector<Trial> trials(const Key& key, const std::string& generator = {});
  std::vector<Mask> masks(const Key& key);
  Record record(const Key& key);

  // Of all problems, oldest first.
  std::vector<Key> keys();
  // The keys that have winners for a mask.
  std::vector<Key> tuned_keys(const std::string& mask_hash);
  // Most requested first.
  std::vector<Key> missed_keys();
  // The configs that won for masks of this block shape, those of like shape and density first.
  std::vector<std::string> similar_configs(const Key& key, const Mask& mask, int limit);
  // The problems with a winner or a miss, oldest first.
  std::vector<Entry> entries(const Filter& filter = {});
  Counts counts();
  // Whether it has any winner or trial, and not just what requests leave.
  bool has_tuning();
  // What is wrong with the file's structure and its binaries. record() finds all else.
  std::vector<std::string> damage();

  // Gives the winners that a problem is to have. It runs under the lock on the file. `held` is
  // empty if any of it is damaged.
  using Combine = std::function<std::vector<Winner>(std::span<const Winner> held,
                                                    std::span<const Winner> offered)>;

  // Replaces the problem's winners, or combines them, and forgets its misses.
  void put_winners(const Problem& problem, const Target& target, std::span<const Winner> winners,
                   std::span<const Binary> binaries, const Combine& combine = {});
  // Gives the stored winners the `generator` of these, if they differ from them in nothing else.
  // The trials of their families get it too; any other family may have changed.
  void restamp(const Key& key, std::span<const Winner> winners);
  void put_trials(const Problem& problem, const Target& target, const std::string& generator,
                  std::span<const Trial> trials);
  // This and put_miss() evict the oldest of their kind; see guess_limit().
  void put_binaries(std::span<const Binary> binaries);
  // Changes nothing if the problem has these names already.
  void put_names(const Key& key, std::span<const std::string> names);
  void put_miss(const Problem& problem, const Target& target, const std::string& name);
  // Changes nothing if there is none.
  void forget_miss(const Key& key);
  void forget_trials(const Key& key);

  // Adds records, all or none, and returns how many problems' winners changed. Measured winners by
  // `generator` end a problem's miss.
  i64 merge(std::span<const Record> records, const std::string& generator, const Combine& combine);

  struct Parts {
    bool winners = false;
    bool trials = false;
    bool miss = false;
    bool name = false;  // those of its names that the filter matches
  };
  struct Pruning {
    Filter filter;
    // What to remove of each problem that the filter selects. It runs under the lock on the file.
    std::function<Parts(const Entry& entry, bool damaged)> choose;
    std::string generator;  // another one's trials stay only beside its winners
    bool dry_run = false;
  };
  // Also removes all that nothing refers to, and shrinks the file. Returns what went.
  Counts prune(const Pruning& pruning);

 private:
  using Mode = sql::Connection::Mode;

  Store(const std::filesystem::path& path, Mode mode, std::chrono::milliseconds timeout);
  static std::unique_ptr<Store> open_reader(const std::filesystem::path& path, Mode mode,
                                            std::chrono::milliseconds timeout);

  // These also keep threads apart.
  sql::Transaction begin_read() { return {connection_, sql::Transaction::Kind::read}; }
  sql::Transaction begin_write() { return {connection_, sql::Transaction::Kind::write}; }

  std::filesystem::path path_;
  std::optional<FileId> file_;
  sql::Connection connection_;
};

}  // namespace maskforge
