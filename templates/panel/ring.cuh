// What the three roles of the panel kernel share: a ring of bytes, handed from role to role in
// steps of any size. Step n uses slot n % kRingSlots of the headers and barriers.
#pragma once

#include "templates/panel_config.cuh"
#include "templates/ptx/tma.cuh"

namespace kernels {

constexpr int kProducerWarps = 3;

struct PanelOperands {
  const TensorMap* x;
  const TensorMap* w;
  const TensorMap* bias;
  const TensorMap* residual;
  const TensorMap* y;
  i64 batch;
  const u32* programs;
  const u32* visits;
  i64 visits_per_cta;
  i64 round_tokens;
};

struct alignas(16) StepHeader {
  u32 low;   // tile bits, or the output's column
  u32 high;  // tile bits, or the output's token
  StepInfo info;
  u32 offset;  // in the ring
};

struct Ring {
  char bytes[kRingBytes];
  StepHeader headers[kRingSlots];
  Barrier filled[kRingSlots];  // producers to consumers
  Barrier freed[kRingSlots];   // consumers or storer, of the whole cluster, to producers
  // Consumers to storer. These two count output steps only; each such step holds a slot until it
  // is stored, so they cannot overflow.
  Barrier staged[kRingSlots];
  u32 staged_slot[kRingSlots];
  u32 windows[kProducerWarps][kWindowWords];
};
static_assert(sizeof(Ring) <= kPanelSharedBytes, "the launch asks for too little shared memory");

INLINE Ring& ring() { return *reinterpret_cast<Ring*>(shared_memory); }
INLINE u32 ring_address(u32 offset) { return shared_address(shared_memory) + offset; }
INLINE u32 slot_of(u32 step) { return step % kRingSlots; }
INLINE u32 parity_of(u32 step) { return step / kRingSlots % 2; }

template <PanelConfig C>
constexpr int kConsumerWarps = 4 * C.warpgroups;

template <PanelConfig C>
INLINE void init_ring() {
  if (threadIdx.x < kRingSlots) {
    ring().filled[threadIdx.x].init(kProducerWarps);
    ring().freed[threadIdx.x].init(kConsumerWarps<C> * C.cluster());
    ring().staged[threadIdx.x].init(kConsumerWarps<C>);
    fence_barrier_init();
  }
  if constexpr (C.cluster() > 1) {
    __syncwarp();
    meet_cluster();
  } else {
    __syncthreads();
  }
}

}  // namespace kernels
