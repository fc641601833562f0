// Bounds what requests leave in a database: misses with their masks, and the binaries of guesses.
// Winners and trials are never touched.
#pragma once

#include "cache/sqlite.h"

namespace maskforge {

// In bytes: $MASKFORGE_CACHE_MIB, or else 256 MiB.
i64 guess_limit();

i64 used_bytes(sql::Connection& connection);

// Ends a write that began at `bytes_before` by removing the oldest, if they are over the limit.
// Measuring them reads much of the file, so that is done only when the file has grown past a
// multiple of a sixteenth of the limit.
void evict_if_grown(sql::Connection& connection, i64 bytes_before);

}  // namespace maskforge
