// Bounds what requests leave in a database: misses with their masks, and the binaries of guesses.
// Winners and trials are never touched.
#pragma once

#include "cache/sqlite.h"

namespace maskforge {

// In bytes: $MASKFORGE_CACHE_MIB, or else 256 MiB.
i64 guess_limit();

// Lives within one write transaction.
class Eviction {
 public:
  explicit Eviction(sql::Connection& connection);

  // Removes the oldest, if they are over the limit. Measuring them reads much of the file, so that
  // is done only when the file has grown past a multiple of a sixteenth of the limit.
  void run();

 private:
  sql::Connection& connection_;
  i64 limit_;
  i64 bytes_before_;
};

}  // namespace maskforge
