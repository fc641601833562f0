// What the kernels on mma.sync share: steps that come by cp.async or TMA, and a warp's products
// with them. A matrix lies in shared memory as TMA leaves it, in halves of 64 columns.
#pragma once

#include "templates/attention/rows.cuh"
#include "templates/common/tile_copy.cuh"
#include "templates/ptx/mma.cuh"
#include "templates/ptx/tma.cuh"

namespace kernels {

// The threads that share a pipeline: a CTA, or in decoding each of its warps.
template <AttentionConfig C>
struct Team {
  static constexpr int kThreads = C.warps() * kWarpSize;
  static constexpr int kBytes = slice_bytes(C);

  static INLINE u32 number() { return C.slices > 1 ? threadIdx.x / kThreads : 0; }
  static INLINE u32 thread() { return threadIdx.x - number() * kThreads; }
  static INLINE u32 memory() { return number() * kBytes; }
  static INLINE void meet() { C.warps() > 1 ? __syncthreads() : __syncwarp(); }
};

// A team copies `Rows` rows to the matrix of `Height` rows at `offset`. Those past `present`
// become zero.
template <AttentionConfig C, int Matrix, int Height, int Rows>
INLINE void copy_rows(u32 offset, const u16* from, i64 stride, int present) {
  UNROLL
  for (int half = 0; half * 64 < C.size_of(Matrix); ++half) {
    copy_tile<Rows, 64, 8, Team<C>::kThreads>(Team<C>::thread(), offset + half * Height * 128,
                                              from + half * 64, stride, present,
                                              min(64, C.size_of(Matrix) - half * 64));
  }
}

// 16 rows by 16 columns. Lanes name rows and columns as `own_row` and `own_col` say.
template <int Height, bool Transposed = false>
INLINE void load_square(u32 (&to)[4], u32 offset, int row, int col, int own_row, int own_col) {
  load_matrices<Transposed>(to, shared_address(shared_memory) + offset +
                                    (col / 64 * Height + row) * 128 +
                                    swizzle<128>(own_row * 128 + (col % 64 + own_col) * 2));
}

template <Element E>
INLINE void mma_16x16(float* acc, const u32 (&a)[4], const u32 (&b)[4]) {
  mma_16x8<E>(*reinterpret_cast<float(*)[4]>(acc), a, b[0], b[1]);
  mma_16x8<E>(*reinterpret_cast<float(*)[4]>(acc + 4), a, b[2], b[3]);
}

// Adds the own strip times the transpose of a step, or of as many of its rows as there are scores.
// own(to, k) gives the strip's k-th 16 columns.
template <AttentionConfig C, int Matrix, int Size, class Own>
INLINE void add_scores(float (&scores)[Size], Own own, u32 step) {
  UNROLL
  for (int k = 0; k < C.size_of(Matrix) / 16; ++k) {
    u32 a[4];
    own(a, k);
    UNROLL
    for (int n = 0; n < Size / 8; ++n) {
      u32 b[4];
      load_square<C.step>(b, step, 16 * n, 16 * k, lane_id() / 16 * 8 + lane_id() % 8,
                          lane_id() / 8 % 2 * 8);
      mma_16x16<C.element>(scores + 8 * n, a, b);
    }
  }
}

template <AttentionConfig C, int Output = 0>
INLINE void add_weighted(HeadAccumulators<C, Output>& acc, const Scores<C>& weights, u32 step) {
  Fragments<C.step> a;
  narrow<C>(a, weights);
  UNROLL
  for (int k = 0; k < C.step / 16; ++k) {
    UNROLL
    for (int n = 0; n < C.output_size(Output) / 16; ++n) {
      u32 b[4];
      load_square<C.step, true>(b, step, 16 * k, 16 * n, lane_id() % 16, lane_id() / 16 * 8);
      mma_16x16<C.element>(acc + 8 * n, a[k], b);
    }
  }
}

template <AttentionConfig C>
class CopiedStep {
 public:
  INLINE explicit CopiedStep(u32 number) : stage_(number % C.stages) {}

  INLINE u32 matrix(int which) const {
    return Team<C>::memory() + kStreamed + (2 * stage_ + which) * C.step_bytes();
  }
  INLINE TermPair* terms() const {
    return reinterpret_cast<TermPair*>(shared_memory + kTerms + stage_ * C.terms_bytes());
  }
  INLINE u32* words() const {
    return reinterpret_cast<u32*>(shared_memory + Team<C>::memory() + kRecords) +
           stage_ * C.record_words();
  }

  INLINE void copy_chunk(int which, int chunk, const Tensor& from, int slot, int head, int token,
                         int present) const {
    if constexpr (C.size_of(1) != C.size_of(0)) {
      if (which == 1) {
        return copy_rows<C, 1, C.step, C.chunk>(matrix(1) + chunk * C.chunk * 128,
                                                from.row(slot, head, token), from.token_stride,
                                                present);
      }
    }
    copy_rows<C, 0, C.step, C.chunk>(matrix(which) + chunk * C.chunk * 128,
                                     from.row(slot, head, token), from.token_stride, present);
  }

  // For TMA, in a team of one warp.
  INLINE Barrier& landed() const {
    return reinterpret_cast<Barrier*>(shared_memory + Team<C>::memory() + kBarriers)[stage_];
  }

  INLINE void load_chunk(int which, int chunk, const TensorMap* from, int slot, int head, int token,
                         int present) const {
    if (!elect_one()) return;
    UNROLL
    for (int half = 0; half < C.width() / 64; ++half) {
      load_rows<C.chunk>(
          shared_address(shared_memory) + matrix(which) + (half * C.step + chunk * C.chunk) * 128,
          from, half * 64, token, present, head, slot, landed(), /*is_read_once=*/true);
    }
  }

  // All of the team calls this, once the step has landed.
  INLINE void clear_behind_window(const Masking& masking) const {
    bool has_cleared = false;
#pragma unroll 1
    for (int chunk = 0; chunk < C.chunks(); ++chunk) {
      const RowsBehind<C> rows(masking, words()[chunk]);
      if (!rows.any()) continue;
      rows.clear(matrix(C.weighted_matrix()), chunk, Team<C>::thread(), Team<C>::kThreads);
      has_cleared = true;
    }
    if (!has_cleared) return;
    if constexpr (C.tma) fence_shared_for_tma();
    Team<C>::meet();
  }

 private:
  static constexpr int kBarriers = mma_layout(C).barriers();
  static constexpr int kStreamed = mma_layout(C).streamed(0, 0);
  static constexpr int kTerms = mma_layout(C).terms(0);
  static constexpr int kRecords = mma_layout(C).records();

  const u32 stage_;
};

// With TMA, each team calls this before for_each_step().
template <AttentionConfig C>
INLINE void open_steps() {
  if (lane_id() < C.stages) CopiedStep<C>(lane_id()).landed().init(1);
  fence_barrier_init();
}

// A team's warps make the same walk. All threads call copy(step, chunk, visit), and later use(step,
// needs_mask), unless all of the step is hidden from the warp, whose bits are `hidden_bits`.
template <AttentionConfig C, class Walker, class Copy, class Use>
INLINE void for_each_step(Walker& walk, u32 hidden_bits, Copy copy, Use use) {
  int started = 0;
#pragma unroll 1
  for (int number = 1 - C.stages; number < started; ++number) {
    if constexpr (!C.tma) wait_for_copies<C.stages - 2>();
    Team<C>::meet();
    if (walk.has_next()) {
      const CopiedStep<C> step(started++);
      if constexpr (C.tma) {
        if (elect_one()) step.landed().arrive_expecting(2 * C.step_bytes());
      }
#pragma unroll 1
      for (int chunk = 0; chunk < C.chunks(); ++chunk) {
        const Visit visit = walk.next();
        if (Team<C>::thread() == 0) step.words()[chunk] = visit.word;
        if (C.notes_heads() && Team<C>::thread() == 0) step.words()[kMaxChunks + chunk] = visit.tag;
        copy(step, chunk, visit);
      }
    }
    if constexpr (!C.tma) commit_copies();
    if (number < 0) continue;
    const CopiedStep<C> step(number);
    u32 any = 0;
    u32 all = ~0U;
    UNROLL
    for (int chunk = 0; chunk < C.chunks(); ++chunk) {
      any |= step.words()[chunk];
      all &= step.words()[chunk];
    }
    if constexpr (C.tma) step.landed().wait(u32(number) / C.stages % 2);
    if constexpr (C.clears_behind_window()) {
      if ((any & kNeedsMaskBit) != 0) step.clear_behind_window(walk.masking());
    }
    if ((all & hidden_bits) != hidden_bits) use(step, (any & (kNeedsMaskBit | hidden_bits)) != 0);
  }
  if constexpr (!C.tma) wait_for_copies<0>();
}

// A warp's forward pass, with its queries in registers.
template <AttentionConfig C>
struct ForwardStrip {
  // A null row is zeros.
  INLINE void load_queries(int h, const u16* row) {
    UNROLL
    for (int i = 0; i < C.head_size / 8; ++i) {
      queries[i / 2][i % 2 * 2 + h] =
          row == nullptr ? 0 : reinterpret_cast<const u32*>(row)[4 * i + lane_id() % 4];
    }
  }

  INLINE void add(const CopiedStep<C>& step, bool needs_mask, const Sight<C>& sight, float scale2) {
    Scores<C> scores = {};
    const auto own = [&](u32(&to)[4], int k) {
      UNROLL
      for (int i = 0; i < 4; ++i) to[i] = queries[k][i];
    };
    add_scores<C, 0>(scores, own, step.matrix(0));
    softmax.modify(scores, sight, step.words());
    if (needs_mask) softmax.hide(scores, sight, step.words());
    softmax.weigh(scores, scale2);
    softmax.rescale(acc);
    add_weighted<C>(acc, scores, step.matrix(1));
  }

  Fragments<C.head_size> queries;
  HeadAccumulators<C> acc = {};
  Softmax<C> softmax;
};

}  // namespace kernels
