// Loads that give zeros, and touch no memory, unless `present`. They are volatile so
// that the compiler leaves them where they are, ahead of all their uses. They are not `.nc`, since
// the assembler moves such loads across wait_for_previous_kernel().
#pragma once

#include "templates/common/element.cuh"

namespace kernels {

// The compiler then adds to this address, and does not work each one out anew from its terms.
template <class T>
INLINE const T* settled(const T* address) {
  asm("" : "+l"(address));
  return address;
}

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

template <int Bytes>
struct Words {
  u32 at[const_max(1, Bytes / 4)];
};

#define LOAD_WORD_IF(type)                                                               \
  asm volatile("{ .reg .pred p; setp.ne.u32 p, %2, 0; @p ld.global." type " %0, [%1]; }" \
               : "+r"(to.at[0])                                                          \
               : "l"(from), "r"(u32{present}))

// Of 1 to 32 bytes.
template <int Bytes>
INLINE void load_words(Words<Bytes>& to, const void* from, bool present) {
  to = {};
  if constexpr (Bytes == 32) {
    // The second load finds its sectors in L1.
    const uint4 low = load_cached(from, present);
    const uint4 high = load_cached(static_cast<const uint4*>(from) + 1, present);
    to = {low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w};
  } else if constexpr (Bytes == 16) {
    const uint4 all = load_once(from, present);
    to = {all.x, all.y, all.z, all.w};
  } else if constexpr (Bytes == 8) {
    asm volatile("{ .reg .pred p; setp.ne.u32 p, %3, 0; @p ld.global.v2.u32 {%0, %1}, [%2]; }"
                 : "+r"(to.at[0]), "+r"(to.at[1])
                 : "l"(from), "r"(u32{present}));
  } else if constexpr (Bytes == 4) {
    LOAD_WORD_IF("u32");
  } else if constexpr (Bytes == 2) {
    LOAD_WORD_IF("u16");
  } else {
    LOAD_WORD_IF("u8");
  }
}

INLINE void prefetch_to_l2(const void* address) {
  asm volatile("prefetch.global.L2 [%0];" : : "l"(address));
}

// Without a branch, which the assembler might take for one that leaves the warp diverged.
INLINE void store_if(void* to, uint4 v, bool present) {
  asm volatile("{ .reg .pred p; setp.ne.u32 p, %5, 0; @p st.global.v4.u32 [%4], {%0, %1, %2, %3}; }"
               :
               : "r"(v.x), "r"(v.y), "r"(v.z), "r"(v.w), "l"(to), "r"(u32{present}));
}

}  // namespace kernels
