// Shared-memory barriers and clusters (sm_90).
#pragma once

#include "templates/ptx/shared.cuh"

namespace kernels {

// A phase ends when all its arrivals are in and all the bytes it expects have landed.
class Barrier {
 public:
  INLINE u32 address() const { return shared_address(&state_); }

  INLINE void init(u32 arrivals) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(address()), "r"(arrivals));
  }

  INLINE void arrive() {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(address()) : "memory");
  }

  INLINE void arrive(u32 count) {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0], %1;" ::"r"(address()), "r"(count)
                 : "memory");
  }

  INLINE void arrive_expecting(u32 bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;"
                 :
                 : "r"(address()), "r"(bytes)
                 : "memory");
  }

  // Arrives at this barrier's twin in the CTA of the given rank, which may be the caller's own.
  INLINE void arrive_in(u32 rank, u32 count) {
    asm volatile(
        "{ .reg .b32 twin; mapa.shared::cluster.u32 twin, %0, %1;"
        "  mbarrier.arrive.shared::cluster.b64 _, [twin], %2; }"
        :
        : "r"(address()), "r"(rank), "r"(count)
        : "memory");
  }

  INLINE bool has_ended(u32 parity) const {
    u32 ended;
    asm volatile(
        "{ .reg .pred p; mbarrier.test_wait.parity.shared::cta.b64 p, [%1], %2;"
        "  selp.u32 %0, 1, 0, p; }"
        : "=r"(ended)
        : "r"(address()), "r"(parity)
        : "memory");
    return ended != 0;
  }

  INLINE void wait(u32 parity) const {
    asm volatile(
        "{ .reg .pred p; again: mbarrier.try_wait.parity.shared::cta.b64 p, [%0], %1;"
        "  @!p bra again; }"
        :
        : "r"(address()), "r"(parity)
        : "memory");
  }

 private:
  u64 state_;
};

// Barrier 0 is __syncthreads()'s.
INLINE void arrive_at_named_barrier(u32 barrier, u32 threads) {
  asm volatile("bar.arrive %0, %1;" ::"r"(barrier), "r"(threads) : "memory");
}

INLINE void wait_at_named_barrier(u32 barrier, u32 threads) {
  asm volatile("bar.sync %0, %1;" ::"r"(barrier), "r"(threads) : "memory");
}

// Makes freshly initialised barriers visible to TMA and to the other CTAs of the cluster.
INLINE void fence_barrier_init() {
  asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
}

// Orders nothing but barrier initialisation, so it does not wait for earlier memory accesses.
INLINE void meet_cluster() {
  asm volatile("barrier.cluster.arrive.relaxed; barrier.cluster.wait;" ::: "memory");
}

INLINE void sync_cluster() {
  asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory");
}

}  // namespace kernels
