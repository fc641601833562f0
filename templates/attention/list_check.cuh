// Finds the faults of a row's lists in the call: a count beyond the capacity, and a block with keys
// that is listed twice, in one list or in both.
#pragma once

#include "templates/attention/operands.cuh"

namespace kernels {

// A whole warp calls this, with `Words` words of shared memory. If they lack a bit for each block,
// it reads the lists once for each range of blocks that they reach into.
template <AttentionConfig C, int Words>
INLINE bool is_faulty_row(const AttentionLists& lists, const Sequence& sequence, int head,
                          int query, u32* bitmap) {
  constexpr u32 kWords = const_min(Words, (C.streamed_blocks + 1023) / 1024 * kWarpSize);
  constexpr u32 kBits = 32 * kWords;
  constexpr int kLoads = 2;  // of a lane, in flight together
  constexpr u32 kNone = ~0U;
  const List first = lists.of<C>(sequence.index, head, query);
  const List second = C.full_lists ? lists.of<C>(sequence.index, head, query, true) : List{};
  const u32 count = first.count + second.count;
  const u32 blocks = min(u32(sequence.keys.length + C.streamed_block - 1) / C.streamed_block,
                         u32(C.streamed_blocks));
  bool has_fault = first.overflows || second.overflows;
  for (u32 lowest = 0; lowest != kNone;) {
    UNROLL
    for (u32 i = 0; i < kWords; i += kWarpSize) bitmap[i + lane_id()] = 0;
    __syncwarp();
    u32 beyond = kNone;
#pragma unroll 1
    for (u32 at = lane_id(); at < count; at += kLoads * kWarpSize) {
      u32 entries[kLoads];
      UNROLL
      for (u32 i = 0, own = at; i < kLoads; ++i, own += kWarpSize) {
        const bool is_first = !C.full_lists || own < first.count;
        entries[i] = own < count
                         ? *(is_first ? first.words + own : second.words + (own - first.count))
                         : kNone;
      }
      UNROLL
      for (const u32 block : entries) {
        if (block >= blocks) continue;
        const u32 bit = 1U << block % 32;
        if (block - lowest < kBits) {
          has_fault |= (atomicOr(bitmap + (block - lowest) / 32, bit) & bit) != 0;
        } else if (block > lowest) {
          beyond = min(beyond, block / 32 * 32);
        }
      }
    }
    __syncwarp();
    lowest = kBits >= C.streamed_blocks ? kNone : __reduce_min_sync(kAllLanes, beyond);
  }
  return __any_sync(kAllLanes, has_fault);
}

template <AttentionConfig C, int Words>
INLINE bool is_faulty(const Job<C>& job, const AttentionLists& lists, u32* bitmap) {
  if constexpr (C.checks_lists()) {
    return job.start < job.own().length &&
           is_faulty_row<C, Words>(lists, job.sequence, job.head, job.start, bitmap);
  } else {
    return false;
  }
}

}  // namespace kernels
