#pragma once

#include "cli/db/db_common.h"

namespace maskforge::cli {

// What the page shows: `problems`, and their `masks` by hash. Every entry must have a winner.
Json report_data(Store& store, std::span<const Entry> entries, Freshness& freshness);

}  // namespace maskforge::cli
