// The producers run a CTA's programs: they find room in the ring for each step and start its
// copies. All of them follow every step, and each issues its share of the copies.
#pragma once

#include "templates/panel/ring.cuh"

namespace kernels {

// Reads a table front to back through shared memory, a few lines ahead, so that no step waits for
// global memory. A line is one word for each lane.
class WordWindow {
 public:
  INLINE WordWindow(const u32* words, int warp)
      : words_(words + lane_id()), window_(ring().windows[warp]) {
    __syncwarp();
    wait_for_copies<0>();
    UNROLL
    for (int line = 0; line < kWindowLines; ++line) fetch(line);
    wait_for_two_lines();
  }

  // Reaches up to a line ahead.
  INLINE u32 operator[](u32 ahead) const { return window_[(position_ + ahead) % kWindowWords]; }

  INLINE void skip(u32 words) {
    const u32 line = position_ / kWarpSize;
    position_ += words;
    if (position_ / kWarpSize == line) return;
    __syncwarp();
    fetch(line + kWindowLines);
    wait_for_two_lines();
  }

 private:
  INLINE void fetch(u32 line) {
    copy_async<4>(shared_address(window_ + line % kWindowLines * kWarpSize + lane_id()),
                  words_ + line * kWarpSize, true);
    commit_copies();
  }

  static INLINE void wait_for_two_lines() {
    wait_for_copies<kWindowLines - 2>();
    __syncwarp();
  }

  const u32* const words_;
  u32* const window_;
  u32 position_ = 0;
};

// Hands out the ring in order. Lane i looks after slot i, so all the steps that stand in the way
// of a new one are waited for at once, in whatever order they are freed.
class RingAllocator {
 public:
  struct Room {
    u32 slot;
    u32 offset;
  };

  INLINE Room reserve(u32 span) {
    if (offset_ + span > kRingBytes) {
      handed_out_ += kRingBytes - offset_;
      offset_ = 0;
    }
    const Room room{slot_of(steps_++), offset_};
    const bool mine = room.slot == lane_id();
    if (busy() && (mine || handed_out_ + span - start_ > kRingBytes)) {
      ring().freed[lane_id()].wait(turns_ / 2 % 2);
      ++turns_;
    }
    __syncwarp();
    if (mine) {
      ++turns_;
      start_ = handed_out_;
    }
    offset_ += span;
    handed_out_ += span;
    return room;
  }

 private:
  INLINE bool busy() const { return turns_ % 2 != 0; }

  u32 steps_ = 0;
  u32 offset_ = 0;
  u32 handed_out_ = 0;  // bytes over all laps; only differences matter, so it may wrap
  u32 start_ = 0;       // of this lane's step, on the scale of handed_out_
  u32 turns_ = 0;       // times that this lane's slot was taken or seen to be free again
};

template <PanelConfig C>
class PanelProducer {
 public:
  INLINE PanelProducer(const PanelOperands& operands, int warp)
      : operands_(operands), warp_(warp) {}

  static INLINE Visit load_visit(const PanelOperands& operands, int first) {
    const int count = static_cast<int>(operands.visits_per_cta);
    if (first + lane_id() >= count) return {kNoToken, 0};
    const uint2 words = __ldg(reinterpret_cast<const uint2*>(operands.visits) + blockIdx.x * count +
                              first + lane_id());
    return {words.x, words.y};
  }

  // `visit` is load_visit(operands, 0), which the caller can start before the ring is ready.
  INLINE void run(Visit visit) {
    const u32 batch = static_cast<u32>(operands_.batch);
    u32 round = 0;
    int first = 0;
    while (true) {
      u32 due = __ballot_sync(kAllLanes, round + visit.token < batch);
      for (; due != 0; due &= due - 1) {
        const int lane = __ffs(due) - 1;
        const u32 own_part = C.sharing == Sharing::w ? blockIdx.x % 2 * C.tokens : 0;
        run_program(from_lane(visit.program, lane),
                    round + from_lane(visit.token, lane) + own_part);
      }
      first += kWarpSize;
      if (first >= operands_.visits_per_cta) {
        first = 0;
        round += static_cast<u32>(operands_.round_tokens);
        if (round >= batch) break;
      }
      visit = load_visit(operands_, first);
    }
    const RingAllocator::Room room = allocator_.reserve(0);
    announce(room.slot, {0, 0, StepInfo::of(StepKind::exit, 0, 0, 0), 0}, 0);
  }

 private:
  INLINE void run_program(u32 program, u32 token) {
    WordWindow window(operands_.programs + program, warp_);
    StepInfo info;
    do {
      const u32 word = window[lane_id()];
      const u32 low = window[0];
      const u32 high = window[1];
      info = {window[2]};
      window.skip(kStepHeadWords + info.panels() + info.tiles());
      const RingAllocator::Room room = allocator_.reserve(info.span());
      if (info.kind() == StepKind::multiply) {
        start_multiply(room.slot, {low, high, info, room.offset}, {word}, token);
      } else {
        start_output(room.slot, {low, token, info, room.offset});
      }
    } while (!info.ends_program());
  }

  // Bytes may land before they are expected: the phase cannot end until every producer is in.
  INLINE void announce(u32 slot, const StepHeader& header, u32 bytes) {
    if (lane_id() != 0) return;
    if (warp_ == 0) ring().headers[slot] = header;
    ring().filled[slot].arrive_expecting(warp_ == 0 ? bytes : 0);
  }

  INLINE void start_multiply(u32 slot, const StepHeader& header, Copy copy, u32 token) {
    const int panels = header.info.panels();
    const int tiles = header.info.tiles();
    announce(slot, header, panels * C.panel_bytes() + tiles * C.tile_bytes());
    const int index = lane_id() - kStepHeadWords;
    if (index < 0 || index >= panels + tiles || lane_id() % kProducerWarps != warp_) return;

    const bool is_panel = index < panels;
    const TensorMap* const map = is_panel ? operands_.x : operands_.w;
    const int col =
        is_panel ? copy.index() * C.panel_cols : copy.index() % C.tiles_across * C.tile_cols;
    const int row = is_panel ? token : copy.index() / C.tiles_across * C.tile_rows;
    const u32 to = ring_address(header.offset) + min(index, panels) * C.panel_bytes() +
                   max(index - panels, 0) * C.tile_bytes();
    if (C.cluster() == 1 || copy.mode() == CopyMode::own) {
      load_box(to, map, col, row, ring().filled[slot]);
    } else if (copy.mode() == CopyMode::for_pair) {
      load_box_for_pair(to, map, col, row, ring().filled[slot]);
    }
  }

  // The room for an output arrives holding the residual, with the bias behind it.
  INLINE void start_output(u32 slot, const StepHeader& header) {
    constexpr int kBytes = (C.epilogue.residual ? C.output_bytes() : 0) + C.bias_bytes();
    const bool present = header.low != kNoColumn;
    announce(slot, header, present ? kBytes : 0);
    if (!present || warp_ != 0 || lane_id() != 0) return;
    const u32 to = ring_address(header.offset);
    if constexpr (C.epilogue.bias) {
      load_box(to + C.output_bytes(), operands_.bias, header.low, 0, ring().filled[slot]);
    }
    if constexpr (C.epilogue.residual) {
      UNROLL
      for (int col = 0; col < C.tile_rows; col += C.output_box_cols()) {
        load_box(to + col * C.tokens * 2, operands_.residual, header.low + col, header.high,
                 ring().filled[slot]);
      }
    }
  }

  const PanelOperands& operands_;
  const int warp_;
  RingAllocator allocator_;
};

}  // namespace kernels
