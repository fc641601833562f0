#pragma once

#include "problem/ops/mod/mod.h"

namespace maskforge {

// Defines the functions that templates/attention/mods.cuh declares.
std::string mod_source(const Mod& mod, DType dtype);

}  // namespace maskforge
