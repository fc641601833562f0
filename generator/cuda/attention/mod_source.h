#pragma once

#include "generator/cuda/attention/mask_parts.h"

namespace maskforge {

// Defines the functions that templates/attention/mods.cuh declares.
std::string mod_source(const Mod& mod, const MaskParts& parts, DType dtype);

}  // namespace maskforge
