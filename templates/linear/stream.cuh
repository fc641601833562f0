// The small-batch kernel, for sm_80 and later: the weights go from memory straight into the
// operands of mma.sync, once, with as many loads under way as the registers hold.
//
// A dot product does not care in which order k comes, as long as X and W agree. So a lane takes any
// 16 neighbouring bytes of a row in one load, BSR values need no packing, and blocks as narrow
// as 8 are gathered for free. Integers are unpacked on the way, and FP8 becomes f16.
#pragma once

#include "templates/linear/reduction.cuh"
#include "templates/linear/stream_weights.cuh"
#include "templates/ptx/mma.cuh"

namespace kernels {

constexpr int common_divisor(int a, int b) { return b == 0 ? a : common_divisor(b, a % b); }

// A warp's accumulators, in tiles of 16 lines of mma's A operand by 8 of B.
template <StreamConfig C>
class StreamAccumulators {
 public:
  // A lane's chunks of eight tokens each, and of eight rows each.
  INLINE void add(const uint4 (&x)[C.tokens / 8], const uint4 (&w)[C.tile_rows / 8]) {
    if constexpr (C.transposed()) {
      multiply(w, x);
    } else {
      multiply(x, w);
    }
  }

  // `scales` are those of the lane's two tokens among every eight.
  INLINE void add_scaled(const StreamAccumulators& more, const Words<4> (&scales)[C.tokens / 8][2],
                         const Words<4>& block_scale) {
    static_assert(C.transposed(), "the tokens must be the accumulators' columns");
    UNROLL
    for (int n = 0; n < kEights; ++n) {
      UNROLL
      for (int i = 0; i < 4; ++i) {
        const float scale =
            __uint_as_float(scales[n][i % 2].at[0]) * __uint_as_float(block_scale.at[0]);
        UNROLL
        for (int m = 0; m < kHalves / 2; ++m) acc_[m][n][i] += scale * more.acc_[m][n][i];
      }
    }
  }

  INLINE void scale(float factor) {
    UNROLL
    for (int i = 0; i < (kHalves + 1) / 2 * kEights * 4; ++i)
      acc_[i / 4 / kEights][i / 4 % kEights][i % 4] *= factor;
  }

  INLINE void put(const Reduction<C>& staged, int slice) const {
    UNROLL
    for (int i = 0; i < (kHalves + 1) / 2 * kEights; ++i) {
      const int m = i / kEights;
      const int n = i % kEights;
      staged.put(acc_[m][n], slice, C.transposed() ? 8 * n : 16 * m,
                 C.transposed() ? 16 * m : 8 * n);
    }
  }

 private:
  static constexpr int kHalves = (C.transposed() ? C.tile_rows : C.tokens) / 8;
  static constexpr int kEights = (C.transposed() ? C.tokens : C.tile_rows) / 8;

  INLINE void multiply(const uint4 (&a)[kHalves], const uint4 (&b)[kEights]) {
    UNROLL
    for (int m = 0; m < kHalves; m += 2) {
      const uint4 low = a[m];
      const uint4 high = kHalves > 1 ? a[(m + 1) % kHalves] : uint4{};
      UNROLL
      for (int n = 0; n < kEights; ++n) {
        multiply(acc_[m / 2][n], {low.x, high.x, low.y, high.y}, b[n].x, b[n].y);
        multiply(acc_[m / 2][n], {low.z, high.z, low.w, high.w}, b[n].z, b[n].w);
      }
    }
  }

  static INLINE void multiply(float (&acc)[4], const u32 (&a)[4], u32 b0, u32 b1) {
    if constexpr (C.is_fp8()) {
      UNROLL
      for (int shift = 0; shift < 32; shift += 16) {
        const auto wide = [&](u32 word) {
          return fp8_pair_as_f16(static_cast<u16>(word >> shift));
        };
        mma_16x8<Element::f16>(acc, {wide(a[0]), wide(a[1]), wide(a[2]), wide(a[3])}, wide(b0),
                               wide(b1));
      }
    } else {
      mma_16x8<C.element>(acc, a, b0, b1);
    }
  }

  float acc_[(kHalves + 1) / 2][kEights][4] = {};
};

// A warp's way through a work item. In each iteration it takes `depth` steps of a chunk for each
// lane.
template <StreamConfig C>
class StreamWarp {
 public:
  INLINE StreamWarp(const LinearOperands& operands, const SplitKTables& tables,
                    const WorkItem& item, i64 token, int slice)
      : operands_(operands),
        tables_(tables),
        weights_(operands, item.first_output % C.block_rows + line()),
        x_(settled(static_cast<const Value*>(operands.x) + (token + line()) * operands.x_stride)),
        token_(token),
        tokens_(tokens_from<C>(operands, token)),
        begin_(item.first * C.tile_chunks()),
        end_(begin_ + item.count * C.tile_chunks()),
        own_(begin_ + slice * kIterationChunks + lane_id() % kSliceChunks) {}

  // Of an iteration's weights and columns, and of the next iteration's slots, so that no load of
  // weights waits for a table. The first iteration finds most of what it needs in the heads.
  INLINE void start_loads(bool is_first, u32 head = 0, u32 slot_head = 0) {
    if (C.has_slots && is_first) look_up(slots_, tables_.slots, true, slot_head);
    UNROLL
    for (int i = 0; i < kSpans; ++i) {
      weights_.load(from_w_[i], C.has_slots ? ChunkAddress{slots_[i], 0, place(i).chunk} : place(i),
                    present(i));
    }
    if (!C.ahead || is_first) look_up(cols_, tables_.list, is_first, head);
    if constexpr (C.ahead) {
      UNROLL
      for (int i = 0; i < kSpans; ++i) {
        if (!is_first) cols_[i] = next_cols_[i];
        next_cols_[i] = look_ahead(tables_.list, i, 0);
      }
    }
    if constexpr (C.has_slots) {
      UNROLL
      for (int i = 0; i < kSpans; ++i) slots_[i] = look_ahead(tables_.slots, i, slots_[i]);
    }
  }

  template <bool Shrinks>
  INLINE void run(StreamAccumulators<C>& acc) {
#pragma unroll 1
    while (has_work()) {
      XChunks from_x[C.depth];
      UNROLL
      for (int step = 0; step < C.depth; ++step) load_x(from_x[step], step);
      if constexpr (C.ahead) {
        multiply_after_next_loads<Shrinks>(acc, from_x);
        continue;
      }
      Words<4> x_scales[kSpans][C.tokens / 8][2];
      if constexpr (C.is_fp8()) {
        UNROLL
        for (int i = 0; i < kSpans; ++i) load_x_scales(x_scales[i], i);
      }
      // Keeps the assembler from putting those loads off until the first weights have arrived.
      if constexpr (C.is_quantized()) __syncwarp();
      UNROLL
      for (int i = 0; i < kSpans; ++i) {
        if constexpr (C.is_fp8()) {
          StreamAccumulators<C> unscaled;
          multiply_span<Shrinks>(unscaled, from_x, from_w_[i], i);
          acc.add_scaled(unscaled, x_scales[i], from_w_[i].scale);
        } else {
          multiply_span<Shrinks>(acc, from_x, from_w_[i], i);
        }
      }
      own_ += kStride;
      if (C.is_quantized() && !has_work()) break;
      // This ends an iteration instead of starting the next, or the assembler would move the loads
      // of X, which must wait for their columns, in front of the loads of W.
      start_loads(false);
    }
    if constexpr (Shrinks) acc.scale(1 << kShrinkBits);
  }

 private:
  using Value = typename Factor<C>::Stored;
  using Span = typename LaneWeights<C>::Span;
  using XChunks = uint4[C.tokens / 8];
  static constexpr u32 kPerBlock = C.block_cols / C.chunk_cols();
  static constexpr int kIterationChunks = C.depth * kSliceChunks;
  static constexpr int kStride =
      C.slices / C.epilogue.sides() * kIterationChunks;  // between iterations
  static constexpr int kSpans = C.depth / C.span;
  static constexpr int kSpanChunks = C.span * kSliceChunks;
  // Spans that lie so far apart are at the same place in their blocks. The compiler cannot see
  // that.
  static constexpr int kPeriod = kPerBlock / common_divisor(kPerBlock, kSpanChunks);

  // This lane's row of W, and its token, among eight.
  static INLINE int line() { return lane_id() / kSliceChunks; }

  // Of this lane's first chunk in the iteration's i-th span.
  INLINE u32 chunk(int i) const { return own_ + i * kSpanChunks; }
  INLINE bool has_work() const { return own_ - lane_id() % kSliceChunks < end_; }
  INLINE bool present(int i) const { return chunk(i) < end_; }
  INLINE ChunkAddress place(int i) const {
    const u32 like = chunk(i % kPeriod);
    return {like / kPerBlock, i / kPeriod * (kPeriod * kSpanChunks / kPerBlock), like % kPerBlock};
  }
  INLINE u32 col(int i) const { return cols_[i] * C.block_cols + place(i).chunk * C.chunk_cols(); }

  // The table's word for the block of each of the iteration's spans.
  INLINE void look_up(u32 (&words)[kSpans], const u32* table, bool is_first, u32 head) const {
    UNROLL
    for (int i = 0; i < kSpans; ++i) {
      const u32 in_item = place(i).block + place(i).later - begin_ / kPerBlock;
      words[i] = is_first ? from_lane(head, in_item) : 0;
      if (present(i) && (!is_first || in_item >= kHeadWords))
        words[i] = __ldg(table + place(i).block + place(i).later);
    }
  }

  // The same for the next iteration's i-th span.
  INLINE u32 look_ahead(const u32* table, int i, u32 past_end) const {
    const u32 next = chunk(i) + kStride;
    return next < end_ ? __ldg(table + next / kPerBlock) : past_end;
  }

  INLINE void load_x(XChunks& to, int step) const {
    const int i = step / C.span;
    const Value* const from = settled(x_ + col(i)) + step % C.span * C.step_cols();
    UNROLL
    for (int m = 0; m < C.tokens / 8; ++m)
      to[m] =
          load_cached(from + m * 8 * operands_.x_stride, present(i) && m * 8 + line() < tokens_);
  }

  INLINE void load_x_scales(Words<4> (&to)[C.tokens / 8][2], int i) const {
    const int first = lane_id() % 4 * 2;
    const float* const from = token_scales(operands_, col(i)) + token_ + first;
    UNROLL
    for (int j = 0; j < C.tokens / 4; ++j) {
      const int offset = j / 2 * 8 + j % 2;
      load_words(to[j / 2][j % 2], from + offset, present(i) && first + offset < tokens_);
    }
  }

  template <bool Shrinks>
  static INLINE void multiply_span(StreamAccumulators<C>& acc, const XChunks (&x)[C.depth],
                                   const Span& span, int i) {
    UNROLL
    for (int step = 0; step < C.span; ++step) {
      uint4 w[C.tile_rows / 8];
      UNROLL
      for (int n = 0; n < C.tile_rows / 8; ++n) {
        if constexpr (Shrinks) {
          w[n] = span.shrunk_chunk(step, n);
        } else {
          w[n] = span.chunk(step, n);
        }
      }
      acc.add(x[i * C.span + step], w);
    }
  }

  template <bool Shrinks>
  INLINE void multiply_after_next_loads(StreamAccumulators<C>& acc, const XChunks (&x)[C.depth]) {
    static_assert(!C.ahead || C.format.is_integer(), "nothing here scales FP8");
    Span held[kSpans];
    UNROLL
    for (int i = 0; i < kSpans; ++i) held[i] = from_w_[i];
    own_ += kStride;
    start_loads(false);
    __syncwarp();  // or the assembler would put those loads off
    UNROLL
    for (int i = 0; i < kSpans; ++i) multiply_span<Shrinks>(acc, x, held[i], i);
  }

  const LinearOperands& operands_;
  const SplitKTables& tables_;
  const LaneWeights<C> weights_;
  const Value* const x_;
  const i64 token_;
  const int tokens_;
  const u32 begin_;  // these three count chunks
  const u32 end_;
  u32 own_;
  Span from_w_[kSpans];
  u32 cols_[kSpans];
  u32 next_cols_[kSpans];
  u32 slots_[kSpans];
};

template <StreamConfig C>
INLINE void stream(LinearOperands operands, const SplitKTables& tables) {
  constexpr int kSideSlices = C.slices / C.epilogue.sides();
  const bool shrinks = C.shrinks() && has_moderate_scales(operands);
  const auto [token, first_side] = find_routed_task<C>(operands);
  const int slice = threadIdx.x / kWarpSize;
  const int side = C.epilogue.gated ? slice / kSideSlices : 0;
  const u32 index = first_side + side;
  const u32 head = load_head(tables, index);
  const u32 slot_head = load_slot_head<C>(tables, index);
  const WorkItem item = begin_item(tables, index);
  if ((!C.rope.exists() && has_no_work<C.epilogue>(tables, index, item)) || token >= operands.batch)
    return store_empty_rows<C>(operands, token, item);

  StreamWarp<C> warp(operands, tables, item, token, slice - side * kSideSlices);
  warp.start_loads(true, head, slot_head);
  const Reduction<C> staged(operands, token, item);
  wait_for_previous_kernel();
  staged.put(Reduction<C>::begin_norms(operands, token, item));
  StreamAccumulators<C> acc;
  if (C.shrinks() && __all_sync(kAllLanes, shrinks)) {
    warp.template run<C.shrinks()>(acc);
  } else {
    warp.template run<false>(acc);
  }
  acc.put(staged, slice);
  staged.store();
}

}  // namespace kernels
