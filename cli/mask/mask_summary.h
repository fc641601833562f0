#pragma once

#include "cli/layers.h"

namespace maskforge::cli {

// Shape, blocks, density and hash.
void print_mask(const Mask& mask, bool json);

// The same, and how full the blocks are at this and other sizes.
void print_mask_with_fill(const LoadedLayer& layer, bool json);

}  // namespace maskforge::cli
