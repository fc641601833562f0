// The format of the Deep Learning Matrix Collection: a line with rows, columns and entries, then
// CSR's row offsets and column indices. It has no values.
#pragma once

#include "problem/formats/entries.h"
#include "problem/formats/lines.h"

namespace maskforge {

Entries parse_smtx(Lines lines, Content content);

}  // namespace maskforge
