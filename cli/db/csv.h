// Cells of CSV files that people open in spreadsheets.
#pragma once

#include <string>

namespace maskforge::cli {

// In quotes, and behind an apostrophe if a spreadsheet would take it for a formula.
std::string csv_text(std::string_view text);

// Also if a spreadsheet would take it for a number, a date or a truth value.
std::string csv_name(std::string_view name);

}  // namespace maskforge::cli
