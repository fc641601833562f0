#pragma once

#include <initializer_list>

#include "base/basics.h"

namespace maskforge {

// XXH3-128 as 32 hex digits, most significant first.
std::string hash_bytes(ByteView bytes);

// Where one part ends and the next begins counts too.
std::string hash_parts(std::initializer_list<std::string_view> parts);

}  // namespace maskforge
