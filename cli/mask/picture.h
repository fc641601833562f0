// Pictures of a mask. Where blocks outnumber pixels, a pixel's shade is the share that is stored.
#pragma once

#include "base/basics.h"
#include "maskforge/mask.h"

namespace maskforge::cli {

// At most `width` characters wide, with its frame.
std::string draw_text(const Mask& mask, i64 width);

// At most `size` pixels on the longer side.
Bytes draw_png(const Mask& mask, i64 size);
std::string draw_svg(const Mask& mask, i64 size, std::string_view title);

}  // namespace maskforge::cli
