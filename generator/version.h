#pragma once

namespace maskforge {

// Of the sources of the generator and of all that it uses; the build defines it.
const char* generator_hash();

}  // namespace maskforge
