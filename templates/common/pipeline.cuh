// Equal stages of shared memory, which producers fill by TMA and consumer warps use in turn.
#pragma once

#include "templates/ptx/tma.cuh"

namespace kernels {

// A full and an empty barrier for each stage lie `Offset` bytes into shared memory. Each warp keeps
// its own stage index and phase.
template <int Stages, int Offset>
class Pipeline {
 public:
  // Called by all threads. A warp initialises one barrier at a time, so the consumers, which are
  // the first warps, share them out.
  template <int Consumers>
  static INLINE void init(int warp, int producers) {
    if (warp < Consumers && lane_id() == 0) {
      UNROLL
      for (int first = 0; first < 2 * Stages; first += Consumers) {
        const int index = first + warp;
        if (index < 2 * Stages) barriers()[index].init(index < Stages ? producers : Consumers);
      }
      fence_barrier_init();
    }
    __syncthreads();
  }

  Pipeline() = default;
  // After so many calls of advance().
  INLINE explicit Pipeline(u32 steps) : stage_(steps % Stages), phase_(steps / Stages % 2) {}

  INLINE int stage() const { return stage_; }
  INLINE Barrier& full_barrier() const { return barriers()[stage_]; }

  INLINE void wait_empty() const { barriers()[Stages + stage_].wait(phase_ ^ 1); }
  INLINE void wait_full() const { full_barrier().wait(phase_); }

  // A whole consumer warp calls this.
  static INLINE void release(int stage) {
    __syncwarp();
    if (elect_one()) barriers()[Stages + stage].arrive();
  }

  INLINE void advance() {
    if (++stage_ < Stages) return;
    stage_ = 0;
    phase_ ^= 1;
  }

 private:
  static INLINE Barrier* barriers() { return reinterpret_cast<Barrier*>(shared_memory + Offset); }

  int stage_ = 0;
  u32 phase_ = 0;
};

}  // namespace kernels
