// The storer is one thread that sends finished outputs from the ring to Y and then frees their
// room, so that the consumers never wait for a store.
#pragma once

#include "templates/panel/ring.cuh"

namespace kernels {

template <PanelConfig C>
class PanelStorer {
 public:
  INLINE void run(const TensorMap* y) {
    while (true) {
      Barrier& staged = ring().staged[slot_of(started_)];
      // The consumers may be waiting for the room, so it is given back before any wait.
      if (freed_ != started_ && !staged.has_ended(parity_of(started_))) free_started();
      staged.wait(parity_of(started_));
      const StepHeader header = ring().headers[ring().staged_slot[slot_of(started_)]];
      if (header.info.kind() == StepKind::exit) break;
      if (header.low != kNoColumn) {
        UNROLL
        for (int col = 0; col < C.tile_rows; col += C.output_box_cols()) {
          store_box(y, header.low + col, header.high,
                    ring_address(header.offset) + col * C.tokens * 2);
        }
        commit_stores();
      }
      ++started_;
    }
    free_started();
  }

 private:
  INLINE void free_started() {
    wait_for_store_reads();
    for (; freed_ != started_; ++freed_) {
      Barrier& freed = ring().freed[ring().staged_slot[slot_of(freed_)]];
      if constexpr (C.cluster() == 1) {
        freed.arrive(kConsumerWarps<C>);
      } else {
        freed.arrive_in(0, kConsumerWarps<C>);
        freed.arrive_in(1, kConsumerWarps<C>);
      }
    }
  }

  u32 started_ = 0;
  u32 freed_ = 0;
};

}  // namespace kernels
