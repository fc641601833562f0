// CSV files that people open in spreadsheets.
#pragma once

#include "cli/output.h"

namespace maskforge::cli {

// `winners` are as `db list` describes them.
std::string csv_of(const Json& winners);

}  // namespace maskforge::cli
