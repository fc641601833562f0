// The storer is one warp that sends finished outputs from the ring to Y and then releases their
// buffer, so that the consumers never wait for a store.
#pragma once

#include "templates/linear/panel/ring.cuh"

namespace kernels {

template <PanelConfig C>
class PanelStorer {
 public:
  INLINE void run(const TensorMap* y) {
    while (true) {
      const Barrier& staged = ring().staged[staged_slot_of(started_)];
      const u32 phase = staged_phase_of(started_);
      // The consumers may be waiting for the buffer, so it is given back before any wait.
      if (released_ != started_ && !__all_sync(kAllLanes, staged.has_ended(phase)))
        release_started();
      staged.wait(phase);
      const u32 slot = ring().staged_slot[staged_slot_of(started_)];
      const StepRecord& record = ring().records[slot];
      if (record.info.kind() == StepKind::exit) break;
      if (lane_id() < record.info.stores()) {
        const StepLocation location = ring().locations[slot];
        const u32 from = ring_address(location.offset) +
                         min(lane_id(), record.info.rows() - 1) * C.output_bytes();
        UNROLL
        for (int col = 0; col < C.outputs(); col += C.output_box_cols()) {
          store_box(y, record.list[lane_id()] + col, location.token, from + col * C.tokens * 2);
        }
      }
      __syncwarp();
      commit_stores();
      ++started_;
    }
    wait_for_store_reads();
  }

 private:
  INLINE void release_started() {
    wait_for_store_reads();
    __syncwarp();
    for (; released_ != started_; ++released_) {
      release_slot<C>(ring().staged_slot[staged_slot_of(released_)], kConsumerWarps<C>);
    }
  }

  u32 started_ = 0;
  u32 released_ = 0;
};

}  // namespace kernels
