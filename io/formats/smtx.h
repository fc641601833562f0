// The format of the Deep Learning Matrix Collection: a line with rows, columns and entries, then
// CSR's row offsets and column indices. It has no values.
#pragma once

#include "io/formats/entries.h"
#include "io/formats/lines.h"

namespace maskforge {

Entries parse_smtx(Lines lines, Content content);

}  // namespace maskforge
