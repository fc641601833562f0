// What the host does for attention on the CPU, whose integers it can read. A GPU's kernels see to
// the same cases themselves, and answer with NaN.
#pragma once

#include "problem/ops/attention.h"

namespace maskforge {

// Refuses lengths, offsets, lists and pages with which tokens would be left out.
void check_host_integers(const Attention& operation, const Call& call);

// Gives the packed tokens that are in no sequence the outputs of a query without keys.
void clear_spare_tokens(const Attention& operation, const Call& call);

}  // namespace maskforge
