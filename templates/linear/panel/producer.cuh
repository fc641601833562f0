// The producers start each step's copies. One warp needs longer for a step than the others need to
// use it, so the planner has decided all that it can, and the warps take the steps round-robin.
#pragma once

#include "templates/common/weight_tile.cuh"
#include "templates/linear/panel/ring.cuh"

namespace kernels {

template <PanelConfig C>
class PanelProducer {
 public:
  INLINE PanelProducer(const TokenMaps& x, const PanelOperands& operands, int warp)
      : x_(x), operands_(operands), step_(warp) {}

  // Lane i takes the warp's i-th entry from here. This comes before run(), and needs no barrier.
  INLINE void load_entries(bool is_first) {
    if (is_first)
      copy_record(operands_.heads + (blockIdx.x * kProducerWarps + step_) * kWarpSize, 0, true);
    const u32 per_cta = static_cast<u32>(operands_.entries_per_cta);
    u32 position = step_ + lane_id() * kProducerWarps;
    u64 round = 0;
    if (operands_.batch > operands_.round_tokens) {
      const u32 count = __ldg(operands_.entry_counts + blockIdx.x);
      round = position / count * operands_.round_tokens;
      position %= count;
    }
    entry_ = reinterpret_cast<const ScheduleEntry*>(
        operands_.entries)[blockIdx.x * per_cta + min(position, per_cta - 1)];
    constexpr u64 kPastAnyBatch = 1U << 31;
    token_ = entry_.token_tile() == ScheduleEntry::kNoTokenTile
                 ? kPastAnyBatch
                 : min(round + entry_.token_tile() * C.cluster_tokens(), kPastAnyBatch);
    UNROLL
    for (int lane = is_first ? 1 : 0; lane < kAhead; ++lane) fetch_record(lane, lane);
  }

  INLINE void run() {
    while (true) {
#pragma unroll 1
      for (int lane = 0; lane < kWarpSize; ++lane, step_ += kProducerWarps) {
        const ScheduleEntry entry{0, from_lane(entry_.word, lane)};
        const u32 token = from_lane(token_, lane);
        fetch_record(lane + kAhead, kAhead);
        wait_for_copies<kAhead>();
        __syncwarp();
        const StepRecord& record = ring().records[slot_of(step_)];
        const u32 word = record.list[index()];
        const StepLocation location{
            entry.offset(), token + (C.sharing == Sharing::w ? blockIdx.x % 2 * C.tokens : 0)};
        const bool done = token >= static_cast<u32>(operands_.batch);
        // The ring starts out empty. Were the first steps' copies mixed, none would land early.
        if (step_ - 1 < kProducerWarps - 1) wait_at_named_barrier(step_, 2 * kWarpSize);
        if (done) {
          announce_exit();
        } else if (record.info.kind() == StepKind::multiply) {
          start_multiply(record.info, {word}, location, entry.wait_mask());
        } else {
          start_output(record.info, word, location, entry.wait_mask());
        }
        __syncwarp();
        if (step_ < kProducerWarps - 1) arrive_at_named_barrier(step_ + 1, 2 * kWarpSize);
        if (done) return;
      }
      load_entries(false);
    }
  }

 private:
  // Records are fetched this many of a warp's entries early, into slots that must be free by then.
  static constexpr int kAhead = 3;
  static_assert((kAhead + 1) * kProducerWarps + kMaxWaitDistance <= kRingSlots, "too few slots");

  static INLINE int index() { return min(lane_id(), kMaxStepList - 1); }

  // For the entry that `lane` holds, which comes `ahead` entries after the current one.
  INLINE void fetch_record(int lane, int ahead) const {
    copy_record(operands_.steps + from_lane(entry_.step, lane), ahead, lane < kWarpSize);
  }

  INLINE void copy_record(const u32* words, int ahead, bool exists) const {
    const StepRecord& record = ring().records[slot_of(step_ + ahead * kProducerWarps)];
    if (exists) {
      copy_async<4>(shared_address(&record) + 4 * lane_id(), words + lane_id(), true);
    }
    commit_copies();
  }

  // Lane i waits for the step i + 1 before this one, if that is in the way. Each warp also sees
  // every old step leave, which is what makes it safe to use their slots again.
  INLINE void claim(StepLocation location, u32 wait_mask, u32 bytes) const {
    constexpr u32 kOldest = ((1U << kProducerWarps) - 1) << (kMaxWaitDistance - 1);
    const u32 earlier = step_ - 1 - lane_id();
    if (((wait_mask | kOldest) >> lane_id() & 1) != 0 && lane_id() < step_) {
      ring().empty[slot_of(earlier)].wait(phase_of(earlier));
    }
    __syncwarp();
    if (lane_id() == 0) {
      ring().locations[slot_of(step_)] = location;
      full_barrier().arrive_expecting(bytes);
    }
  }

  INLINE Barrier& full_barrier() const { return ring().full[slot_of(step_)]; }

  // Each warp does this at its first entry past the end; the consumers stop at the earliest.
  INLINE void announce_exit() const {
    wait_for_copies<0>();
    __syncwarp();
    if (lane_id() != 0) return;
    ring().records[slot_of(step_)].info = StepInfo::of(StepKind::exit, 0, 0);
    full_barrier().arrive();
  }

  INLINE void start_multiply(StepInfo info, Copy copy, StepLocation location, u32 wait_mask) {
    const bool is_panel = lane_id() < info.panels();
    // Under Sharing::w, one CTA's tokens may all lie past the batch.
    const int tokens = max(0, min(static_cast<int>(operands_.batch - location.token), C.tokens));
    const TensorMap* const map = is_panel ? x_.for_rows<C.tokens>(tokens) : operands_.w;
    const int col = is_panel ? copy.index() * C.panel_cols
                             : copy.index() % C.tiles_across * C.tile().value_cols();
    const int row =
        is_panel ? location.token : copy.index() / C.tiles_across * C.tile().value_rows();
    const u32 to = ring_address(location.offset) + lane_id() * C.tile_bytes() +
                   min(lane_id(), info.panels()) * (C.panel_bytes() - C.tile_bytes());
    const bool is_idle = lane_id() >= info.panels() + info.tiles() || (is_panel && tokens == 0);
    if (C.fp8 && !is_idle && !is_panel) {
      const char* const scales =
          static_cast<const char*>(operands_.values) + operands_.scales_offset;
      ring().records[slot_of(step_)].list[lane_id()] =
          __ldg(reinterpret_cast<const u32*>(scales) + copy.index() / C.tiles_per_block);
    }
    Pixel corner{};
    Tap tap{};
    if constexpr (C.window.exists()) {
      corner = corner_of<C.window>(operands_.images, location.token);
      tap = tap_of<C.window>(col);
    }
    const int scale_bytes = C.fp8 && tokens > 0 ? C.tokens * 4 : 0;
    claim(location, wait_mask,
          info.panels() * (tokens * C.panel_cols * C.value_bytes() + scale_bytes) +
              info.tiles() * C.tile_bytes());
    if (is_idle) return;
    if constexpr (C.window.exists()) {
      if (is_panel) return load_window(to, map, corner, tap, copy.mode());
    }
    if (C.fp8 && is_panel)
      load_box(to + C.x_bytes(), operands_.x_scales, location.token, col / kFp8Group,
               full_barrier());
    WeightTile<C.tile()>::for_each_box(to, col, [&](u32 box, int box_col) {
      if (is_panel && box != to) return;
      if (C.cluster() == 1 || copy.mode() == CopyMode::own) {
        load_box(box, map, box_col, row, full_barrier());
      } else if (copy.mode() == CopyMode::for_pair) {
        load_box_for_pair(box, map, box_col, row, full_barrier());
      }
    });
  }

  INLINE void load_window(u32 to, const TensorMap* map, const Pixel& corner, const Tap& tap,
                          CopyMode mode) const {
    if (C.cluster() == 1 || mode == CopyMode::own) {
      load_pixels<false>(to, map, tap.channel, corner.x, corner.y, corner.image, tap.x, tap.y,
                         full_barrier());
    } else if (mode == CopyMode::for_pair) {
      load_pixels<true>(to, map, tap.channel, corner.x, corner.y, corner.image, tap.x, tap.y,
                        full_barrier());
    }
  }

  // TMA preloads the output staging buffer with the residual, and the addends behind it.
  INLINE void start_output(StepInfo info, u32 column, StepLocation location, u32 wait_mask) {
    constexpr int kScalesBytes = C.sums_statistics ? 0 : C.scales_bytes();
    constexpr int kRowBytes =
        (C.epilogue.residual ? C.output_bytes() : 0) + C.lines() * C.outputs() * 2;
    claim(location, wait_mask, info.rows() * kRowBytes + (info.rows() > 0 ? kScalesBytes : 0));
    if (lane_id() >= info.rows()) return;
    const u32 to = ring_address(location.offset);
    const u32 addends = to + info.rows() * C.output_bytes() + lane_id() * C.addends_pitch();
    UNROLL
    for (int line = 0; line < C.lines(); ++line) {
      const bool is_bias = line < C.epilogue.bias_lines();
      load_box(addends + line * C.line_bytes(), is_bias ? operands_.bias : operands_.next_weight,
               column, is_bias ? line : 0, full_barrier());
    }
    if (kScalesBytes > 0 && lane_id() == 0)
      load_box(addends + C.lines() * C.line_bytes(), operands_.scales, location.token, 0,
               full_barrier());
    if constexpr (C.epilogue.residual) {
      UNROLL
      for (int col = 0; col < C.tile_rows; col += C.output_box_cols()) {
        load_box(to + lane_id() * C.output_bytes() + col * C.tokens * 2, operands_.residual,
                 column + col, location.token, full_barrier());
      }
    }
  }

  const TokenMaps& x_;
  const PanelOperands& operands_;
  u32 step_;
  ScheduleEntry entry_;
  u32 token_;
};

}  // namespace kernels
