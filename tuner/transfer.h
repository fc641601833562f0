// Moving records from one database to another.
#pragma once

#include "cache/store.h"

namespace maskforge {

struct Transfer {
  i64 problems = 0;
  i64 improved = 0;                 // problems whose winners are new or better
  std::vector<std::string> damage;  // of what was left out
};

// Merges the records of `keys` into `to`, a few at a time, so that others can use it meanwhile.
// `trim` may first take parts out of each.
Transfer transfer(Store& from, std::span<const Key> keys, Store& to,
                  const std::function<void(Record&)>& trim = {});

}  // namespace maskforge
