// NIST's Matrix Market format: coordinate and array, with every field and symmetry.
#pragma once

#include "io/formats/entries.h"
#include "io/formats/lines.h"

namespace maskforge {

// Whether the banner is among the first lines.
bool is_matrix_market(Lines lines);

Entries parse_matrix_market(Lines lines, Content content);

std::string format_matrix_market(const Matrix& matrix);

}  // namespace maskforge
