// Loads of 16 bytes that give zeros, and touch no memory, unless `present`. They are volatile so
// that the compiler leaves them where they are, ahead of all their uses. They are not `.nc`, since
// the assembler moves such loads across wait_for_previous_kernel().
#pragma once

#include "templates/element.cuh"

namespace kernels {

#define LOAD_16_IF(instruction)                                        \
  uint4 v{};                                                           \
  asm volatile("{ .reg .pred p; setp.ne.u32 p, %5, 0; @p " instruction \
               ".v4.u32 {%0, %1, %2, %3}, [%4]; }"                     \
               : "+r"(v.x), "+r"(v.y), "+r"(v.z), "+r"(v.w)            \
               : "l"(from), "r"(u32{present}));                        \
  return v

INLINE uint4 load_cached(const void* from, bool present) { LOAD_16_IF("ld.global"); }

// Leaves L1 to the data that is used again.
INLINE uint4 load_once(const void* from, bool present) {
  LOAD_16_IF("ld.global.L1::no_allocate.L2::128B");
}

}  // namespace kernels
