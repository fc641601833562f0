#pragma once

namespace maskforge::cpu {

// Of the files in this folder; the build defines it.
const char* generator_hash();

}  // namespace maskforge::cpu
