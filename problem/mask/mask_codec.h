// A mask's canonical bytes: what the hash covers and the database stores. This format is frozen.
//
// All numbers are unsigned LEB128: rows, columns, block rows, block columns; then for each block
// row its count of blocks, followed by the number of empty blocks in front of each.
#pragma once

#include "base/basics.h"
#include "maskforge/mask.h"

namespace maskforge {

Bytes encode_mask(const Mask& mask);
Mask decode_mask(ByteView bytes);

}  // namespace maskforge
