// What the three roles of the panel kernel share: a ring of bytes, handed from role to role in
// steps of any size. A CTA's n-th step uses slot n % kRingSlots of the records and barriers.
#pragma once

#include "templates/common/window.cuh"
#include "templates/linear/fused/rotation.cuh"
#include "templates/linear/fused/statistics.cuh"
#include "templates/linear/panel_config.cuh"
#include "templates/ptx/tma.cuh"

namespace kernels {

constexpr int kRingSlots = 32;
constexpr int kStagedSlots = 24;

struct PanelOperands {
  const TensorMap* w;
  const TensorMap* bias;
  const TensorMap* residual;
  const TensorMap* y;
  i64 batch;
  Images images;
  RopeOperands rope;
  DeferredOperands deferred;
  const TensorMap* scales;  // of a deferred norm, unless the consumers sum the statistics
  const TensorMap* next_weight;
  NextNormOperands next_norm;
  const TensorMap* x_scales;
  const void* values;
  i64 scales_offset;  // in bytes, from the values to each block's scale
  void* y_scales;
  i64 y_scales_stride;
  const u32* steps;
  const u32* heads;
  const u32* entries;
  const u32* entry_counts;
  i64 entries_per_cta;
  i64 round_tokens;
};

// A copy of a step's words. For FP8, the producer puts each tile's scale in the place of its word.
struct alignas(16) StepRecord {
  u32 low_bits;
  u32 high_bits;
  StepInfo info;
  u32 list[kMaxStepList];
};

struct alignas(8) StepLocation {
  u32 offset;  // in the ring
  u32 token;
};

struct Ring {
  char bytes[kRingBytes];
  StepRecord records[kRingSlots];
  StepLocation locations[kRingSlots];
  Barrier full[kRingSlots];   // producer to consumers
  Barrier empty[kRingSlots];  // consumers or storer, of the whole cluster, to producers
  // Consumers to storer. These two count only the steps that go to the storer, of which no more
  // than kMaxWaitDistance are in the ring, and the exit.
  Barrier staged[kStagedSlots];
  u16 staged_slot[kStagedSlots];
};
static_assert(sizeof(Ring) <= kHopperSharedBytes, "the launch asks for too little shared memory");

INLINE Ring& ring() { return *reinterpret_cast<Ring*>(shared_memory); }
INLINE u32 ring_address(u32 offset) { return shared_address(shared_memory) + offset; }
INLINE u32 slot_of(u32 step) { return step % kRingSlots; }
INLINE u32 phase_of(u32 step) { return step / kRingSlots % 2; }
INLINE u32 staged_slot_of(u32 output) { return output % kStagedSlots; }
INLINE u32 staged_phase_of(u32 output) { return output / kStagedSlots % 2; }

template <PanelConfig C>
constexpr int kConsumerWarps = 4 * C.warpgroups;

// A whole warp calls this, on behalf of `warps` consumer warps.
template <PanelConfig C>
INLINE void release_slot(u32 slot, u32 warps) {
  if constexpr (C.cluster() == 1) {
    if (lane_id() == 0) ring().empty[slot].arrive(warps);
  } else {
    if (lane_id() < C.cluster()) ring().empty[slot].arrive_in(lane_id(), warps);
  }
}

// A warp initialises barriers one at a time, however many lanes ask, at some 60 clocks each. So the
// consumer warps share them out, while the producers read their first entries.
template <PanelConfig C>
INLINE void init_ring(int warp) {
  constexpr int kWarps = kConsumerWarps<C>;
  if (warp < kWarps && lane_id() == 0) {
    UNROLL
    for (int first = 0; first < kRingSlots; first += kWarps) {
      const int slot = first + warp;
      if (kRingSlots % kWarps != 0 && slot >= kRingSlots) break;
      ring().full[slot].init(1);
      ring().empty[slot].init(kWarps * C.cluster());
      if (slot < kStagedSlots) ring().staged[slot].init(kWarps);
    }
    fence_barrier_init();
  }
  if constexpr (C.cluster() > 1) {
    __syncwarp();
    arrive_at_cluster();
    wait_for_cluster();
  } else {
    __syncthreads();
  }
}

}  // namespace kernels
