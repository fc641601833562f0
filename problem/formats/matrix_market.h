// NIST's Matrix Market format: coordinate and array, with every field and symmetry.
#pragma once

#include "problem/formats/entries.h"
#include "problem/formats/lines.h"

namespace maskforge {

// Whether the banner is among the first lines.
bool is_matrix_market(Lines lines);

Entries parse_matrix_market(Lines lines, Content content);

std::string format_matrix_market(const Matrix& matrix);

}  // namespace maskforge
