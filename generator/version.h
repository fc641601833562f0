#pragma once

namespace maskforge {

// Of the generator's sources; the build defines it.
const char* generator_hash();

}  // namespace maskforge
