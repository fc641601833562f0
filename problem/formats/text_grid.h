// Grids of 0 and 1 as text: one row to a line, with spaces, tabs, commas, semicolons or nothing
// between the entries. Blank lines, and comments from '#' on, are skipped.
#pragma once

#include "problem/matrix.h"

namespace maskforge {

Matrix parse_text_grid(std::string_view text, Content content);

std::string format_text_grid(ByteView entries, i64 cols, char separator);

}  // namespace maskforge
