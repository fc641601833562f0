// A matrix as text: one row to a line, with spaces, tabs, commas or semicolons between the entries,
// or nothing if they are all 0 and 1. docs/masks.md has the rules for all that may surround them.
#pragma once

#include "io/formats/lines.h"
#include "problem/mask/matrix.h"

namespace maskforge {

Matrix parse_text_grid(const Lines& lines, Content content);

std::string format_text_grid(const Matrix& matrix, char separator);

}  // namespace maskforge
