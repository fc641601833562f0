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

  INLINE void arrive_if(bool wanted) {
    asm volatile(
        "{ .reg .pred p; setp.ne.u32 p, %1, 0; @p mbarrier.arrive.shared::cta.b64 _, [%0]; }"
        :
        : "r"(address()), "r"(u32{wanted})
        : "memory");
  }

  INLINE void arrive_expecting(u32 bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;"
                 :
                 : "r"(address()), "r"(bytes)
                 : "memory");
  }

  // Arrives once the thread's cp.async copies have landed. This, arrive() and has_ended() also work
  // on sm_80.
  INLINE void arrive_after_copies() {
    asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(address())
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

  INLINE bool has_ended(u32 phase) const {
    u32 ended;
    asm volatile(
        "{ .reg .pred p; mbarrier.test_wait.parity.shared::cta.b64 p, [%1], %2;"
        "  selp.u32 %0, 1, 0, p; }"
        : "=r"(ended)
        : "r"(address()), "r"(phase)
        : "memory");
    return ended != 0;
  }

  INLINE void wait(u32 phase) const {
    asm volatile(
        "{ .reg .pred p; again: mbarrier.try_wait.parity.shared::cta.b64 p, [%0], %1;"
        "  @!p bra again; }"
        :
        : "r"(address()), "r"(phase)
        : "memory");
  }

 private:
  u64 state_;
};

// True in one lane of the warp, all of whose lanes must call it.
INLINE bool elect_one() {
  u32 elected;
  asm volatile("{ .reg .pred p; elect.sync _|p, 0xffffffff; selp.u32 %0, 1, 0, p; }"
               : "=r"(elected));
  return elected != 0;
}

// Named barriers work on any device. Barrier 0 is __syncthreads()'s.
INLINE void arrive_at_named_barrier(u32 barrier, u32 threads) {
  asm volatile("bar.arrive %0, %1;" ::"r"(barrier), "r"(threads) : "memory");
}

// All that wait must do so at one instruction.
INLINE void wait_at_named_barrier(u32 barrier, u32 threads) {
  asm volatile("bar.sync %0, %1;" ::"r"(barrier), "r"(threads) : "memory");
}

// For warps that come from different branches.
INLINE void meet_at_named_barrier(u32 barrier, u32 threads) {
  asm volatile("barrier.sync %0, %1;" ::"r"(barrier), "r"(threads) : "memory");
}

// Makes freshly initialised barriers visible to TMA and to the other CTAs of the cluster.
INLINE void fence_barrier_init() {
  asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
}

// Orders nothing but barrier initialisation, so it does not wait for earlier memory accesses.
INLINE void arrive_at_cluster() { asm volatile("barrier.cluster.arrive.relaxed;" ::: "memory"); }

// For all the threads of the cluster that have not exited.
INLINE void wait_for_cluster() { asm volatile("barrier.cluster.wait;" ::: "memory"); }

INLINE void sync_cluster() {
  asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory");
}

// Writes to the shared memory of the cluster's CTA of that rank, and counts the bytes at its twin
// of the barrier.
template <int Size>
INLINE void send(u32 rank, u32 address, const float (&values)[Size], const Barrier& landed) {
#if __CUDACC_VER_MAJOR__ == 12 && __CUDACC_VER_MINOR__ == 0  // which has no st.async
  UNROLL
  for (int i = 0; i < Size; ++i) {
    asm volatile(
        "{ .reg .b32 to; mapa.shared::cluster.u32 to, %1, %0; st.shared::cluster.f32 [to], %2; }"
        :
        : "r"(rank), "r"(address + 4 * i), "f"(values[i])
        : "memory");
  }
  asm volatile(
      "{ .reg .b32 twin; mapa.shared::cluster.u32 twin, %1, %0; fence.acq_rel.cluster;"
      "  mbarrier.complete_tx.relaxed.cluster.shared::cluster.b64 [twin], %2; }"
      :
      : "r"(rank), "r"(landed.address()), "r"(4 * Size)
      : "memory");
#else
#define TWINS                                                                                      \
  "{ .reg .b32 to, twin; mapa.shared::cluster.u32 to, %1, %0; mapa.shared::cluster.u32 twin, %2, " \
  "%0; st.async.weak.shared::cluster.mbarrier::complete_tx::bytes"
#define ADDRESSES "r"(rank), "r"(address), "r"(landed.address())
  if constexpr (Size == 4) {
    asm volatile(TWINS ".v4.f32 [to], {%3, %4, %5, %6}, [twin]; }" ::ADDRESSES, "f"(values[0]),
                 "f"(values[1]), "f"(values[2]), "f"(values[3])
                 : "memory");
  } else if constexpr (Size == 2) {
    asm volatile(TWINS ".v2.f32 [to], {%3, %4}, [twin]; }" ::ADDRESSES, "f"(values[0]),
                 "f"(values[1])
                 : "memory");
  } else {
    asm volatile(TWINS ".f32 [to], %3, [twin]; }" ::ADDRESSES, "f"(values[0]) : "memory");
  }
#undef TWINS
#undef ADDRESSES
#endif
}

}  // namespace kernels
