// One line of a text grid.
#pragma once

#include <optional>

#include "base/basics.h"

namespace maskforge {

// Of a row whose zeros and ones are run together.
constexpr char kNoSeparator = '\0';

// Replaces `fields` with a line's, without quotes, brackets, a comment or trailing separators.
// Semicolons part them if there are any, else tabs, else commas, else spaces. Quotes around a
// whole row are dropped. Returns the separator.
char split_grid_line(std::string_view line, std::vector<std::string_view>& fields);

// Whether a field is true or false, in any case.
bool is_truth(std::string_view field);

// A number with a decimal point or comma, or a truth value.
std::optional<double> grid_value(std::string_view field);
inline bool is_grid_value(std::string_view field) { return grid_value(field).has_value(); }

// Whether a field is made of the digits 0 and 1 alone.
bool is_bits(std::string_view field);

}  // namespace maskforge
