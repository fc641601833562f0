// Misses as JSON Lines, for machines whose database is read-only. docs/deployment.md gives the
// format.
#pragma once

#include <filesystem>
#include <mutex>
#include <set>

#include "cache/records.h"
#include "io/formats/lines.h"

namespace maskforge {

// Any number of threads and processes may append to one file.
class MissFile {
 public:
  // `given`, else $MASKFORGE_MISS_FILE, else none.
  explicit MissFile(const std::filesystem::path& given);

  // Writes a problem only once for each name. Refuses a file that holds anything else.
  void append(const Problem& problem, const Target& target, const std::string& name);

 private:
  std::filesystem::path path_;
  std::mutex mutex_;
  std::set<std::pair<Key, std::string>> written_;
};

struct LoggedMiss {
  std::string name;
  Problem problem;
  Key key;  // with the device that missed it
};

struct LoggedMisses {
  std::vector<LoggedMiss> misses;  // one for each line
  std::vector<i64> cut_lines;      // whose writer died; they are passed over
};

LoggedMisses parse_misses(Lines lines);

}  // namespace maskforge
