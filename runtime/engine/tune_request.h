// MissPolicy::tune. The runtime cannot tune, so it asks the `maskforge` command to.
#pragma once

#include <filesystem>

#include "problem/operation.h"

namespace maskforge {

struct TuneRequest {
  std::shared_ptr<const Operation> operation;
  std::vector<i64> batches;
  std::string name;
  std::string device;
  std::filesystem::path database;

  Bytes encode() const;
  static TuneRequest decode(ByteView bytes);
};

// The hidden subcommand that takes one TuneRequest, and answers with an error's text or nothing.
constexpr const char* kTuneRequestCommand = "internal-tune";

// Returns when the winners are in the database.
void tune_in_child(const std::filesystem::path& executable, const TuneRequest& request);

// The command that was installed with this library.
std::filesystem::path installed_executable();

}  // namespace maskforge
