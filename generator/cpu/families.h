#pragma once

#include "generator/family.h"

namespace maskforge::cpu {

const Family& tile_family();
const Family& dot_family();
const Family& planes_family();
const Family& attention_family();

}  // namespace maskforge::cpu
