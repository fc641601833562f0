// A W of several matrices: a gated layer's two, or the experts'.
#pragma once

#include "problem/ops/linear.h"

namespace maskforge {

// Refuses parts that differ in shape or block, and another number than the options call for.
void check_parts(std::span<const Mask> parts, const LinearParameters& options);

// One below the other, each filled up to whole blocks. A single part stays as it is.
Mask stacked(std::span<const Mask> parts);

// The same, once check_parts() has passed.
Mask checked_stack(std::span<const Mask> parts, const LinearParameters& options);

// Refuses all but experts that are plain products.
void check_has_gradients(const LinearParameters& options);

// Each part's values as BSR values of the layout, one after the other.
Bytes pack_parts(std::span<const Mask> parts, std::span<const HostValues> values, Layout layout,
                 DType dtype);

}  // namespace maskforge
