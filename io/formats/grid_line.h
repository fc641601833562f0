// One line of a text grid.
#pragma once

#include <optional>

#include "base/basics.h"

namespace maskforge {

// Replaces `fields` with a line's, without quotes, brackets, a comment or trailing separators.
// Semicolons part them if there are any, else tabs, else commas, else spaces. Quotes around a
// whole row are dropped.
void split_grid_line(std::string_view line, std::vector<std::string_view>& fields);

// Removes up to `margin` empty fields from the front, and returns how many.
i64 drop_margin(std::vector<std::string_view>& fields, i64 margin);

// Whether a field is true or false, in any case.
bool is_truth(std::string_view field);

// A number with a decimal point or comma, or a truth value.
std::optional<double> grid_value(std::string_view field);

// Whether a field is made of the digits 0 and 1 alone.
bool is_bits(std::string_view field);

}  // namespace maskforge
