// The output, or dQ, of attention with blocks for each token, on mma.sync. A warp has 16 rows,
// which with 16 heads in a group are one token. The CTA's warps share the blocks that they have in
// common, and each skips those that are not its own.
#pragma once

#include "templates/attention/copied.cuh"
#include "templates/attention/unreached.cuh"
#include "templates/ptx/grid.cuh"
#include "templates/tokens/union_producer.cuh"

namespace kernels {

// A warp's rows of Q or dO, as the A operands of its products.
template <TokenConfig C, int Matrix>
class OwnMatrix {
 public:
  static constexpr int kSteps = C.size_of(Matrix) / 16;

  // A null row is zeros.
  static INLINE void read(u32 (&to)[4], const u16* const (&rows)[2], int k) {
    UNROLL
    for (int i = 0; i < 4; ++i) {
      const auto* const pairs = reinterpret_cast<const u32*>(rows[i % 2]);
      to[i] = pairs == nullptr ? 0 : __ldg(pairs + 8 * k + i / 2 * 4 + lane_id() % 4);
    }
  }

  INLINE explicit OwnMatrix(const u16* const (&rows)[2]) {
    UNROLL
    for (int k = 0; k < kSteps; ++k) {
      u32 words[4];
      read(words, rows, k);
      at(k) = {words[0], words[1], words[2], words[3]};
    }
  }

  INLINE void get(u32 (&to)[4], int k) {
    const uint4 words = at(k);
    to[0] = words.x;
    to[1] = words.y;
    to[2] = words.z;
    to[3] = words.w;
  }

  // By the transpose of a chunk.
  INLINE void multiply(float (&scores)[C.chunk / 2], u32 chunk) {
    add_scores<C, Matrix>(
        scores, [&](u32(&to)[4], int k) { get(to, k); }, chunk);
  }

 private:
  static constexpr bool kIsShared = C.is_shared(Matrix);
  static constexpr int kOffset = C.own_offset(Matrix);

  // Each thread reads only what it wrote.
  INLINE uint4& at(int k) {
    if constexpr (kIsShared) {
      return reinterpret_cast<uint4*>(shared_memory + kOffset)[k * C.tile * 2 + threadIdx.x];
    } else {
      return fragments_[k];
    }
  }

  uint4 fragments_[kIsShared ? 1 : kSteps];
};

template <TokenConfig C>
class TokenStrip {
 public:
  INLINE TokenStrip(const AttentionOperands& operands, const TokenLists& lists,
                    const RowTile<C>& rows, int warp)
      : operands_(operands),
        lists_(lists),
        rows_(rows),
        warp_(warp),
        scale2_(operands.scale() * float(kLog2E)) {}

  INLINE void forward() {
    OwnMatrix<C, 0> queries({input(operands_.q, 0), input(operands_.q, 1)});
    HeadAccumulators<C> acc = {};
    Softmax<kChunk> softmax;
    const bool is_valid = walk([&](int key) {
      Scores<kChunk> scores = {};
      queries.multiply(scores, chunk(0, key));
      hide(scores, key, -infinity());
      softmax.weigh(scores, scale2_);
      softmax.rescale(acc);
      add_rows(acc, scores, chunk(1, key));
    });
    UNROLL
    for (int h = 0; h < 2; ++h) {
      const auto last = softmax.end(h, counts(h), !is_valid, -infinity());
      if constexpr (C.splits > 1) {
        if (is_written(h))
          softmax.store_partial(split_output<C>(operands_, lse_index(h), rows_.split), acc, h,
                                last);
      } else {
        store_row<C>(output(operands_.o, h), acc, h, last.factor, last.is_empty);
        if (operands_.lse != nullptr && is_written(h) && lane_id() % 4 == 0)
          static_cast<float*>(operands_.lse)[lse_index(h)] = last.lse2 * kLogOf2;
      }
    }
  }

  // It leaves the rows' terms for token_keys.
  INLINE void backward(const Inversion& inversion) {
    OwnMatrix<C, 1> gradients({input(operands_.d_o, 0), input(operands_.d_o, 1)});
    float lse2[2];
    float delta[2];
    find_terms(gradients, lse2, delta);
    UNROLL
    for (int h = 0; h < 2; ++h) {
      if (!counts(h) || lane_id() % 4 != 0) continue;
      inversion.terms<C>(operands_, rows_.sequence)[i64{token(h)} * C.heads + head(h)] = {
          lse2[h], delta[h], reach(h)};
    }
    OwnMatrix<C, 0> queries({input(operands_.q, 0), input(operands_.q, 1)});
    HeadAccumulators<C> acc = {};
    const bool is_valid = walk([&](int key) {
      Scores<kChunk> scores = {};
      Scores<kChunk> slopes = {};
      queries.multiply(scores, chunk(0, key));
      gradients.multiply(slopes, chunk(1, key));
      UNROLL
      for (int i = 0; i < C.chunk / 2; ++i) {
        slopes[i] =
            fast_exp2(fmaf(scores[i], scale2_, -lse2[row_of(i)])) * (slopes[i] - delta[row_of(i)]);
      }
      hide(slopes, key, 0);
      add_rows(acc, slopes, chunk(0, key));
    });
    UNROLL
    for (int h = 0; h < 2; ++h) {
      store_row<C>(output(operands_.d_q, h), acc, h, is_valid ? operands_.scale() : not_a_number(),
                   is_valid && !counts(h));
    }
  }

 private:
  static constexpr AttentionConfig kChunk = C.of_chunk();
  static constexpr bool kHasOneToken = C.strips_have_one_token();

  // Calls use(first key in the step) for the chunks of the warp's own steps. Returns whether the
  // call had no fault.
  template <class Use>
  INLINE bool walk(Use use) {
    bool has_pages = true;
    const int reaches[2] = {reach(0), reach(kHasOneToken ? 0 : 1)};
#pragma unroll 1
    for (;; ring_.advance()) {
      ring_.wait_full();
      const StepRecord record = ring_.record();
      if (record.start == StepRecord::kEnd) return has_pages && !rows_.sequence.is_invalid();
      const bool is_own = (record.owners >> warp_ & 1) != 0;
      if (C.page_size > 0 && is_own && record.start == StepRecord::kMissingPage) {
        has_pages = false;
      } else if (is_own) {
        UNROLL
        for (int h = 0; h < 2; ++h) {
          const bool is_listed = kHasOneToken || lists(h, u32(record.start) / C.block, reaches[h]);
          seen_[h] = is_listed ? reaches[h] - record.start : 0;
        }
#pragma unroll 1
        for (int key = 0; key < C.step; key += C.chunk) use(key);
      }
      ring_.release();
    }
  }

  INLINE u32 chunk(int matrix, int key) const { return ring_.matrix(matrix) + key * 128; }

  INLINE void hide(Scores<kChunk>& values, int key, float with) const {
    if (kHasOneToken && seen_[0] >= C.step) return;
    UNROLL
    for (int i = 0; i < C.chunk / 2; ++i) {
      const bool is_seen = i / 4 * 8 + i % 2 < seen_[row_of(i)] - key - lane_id() % 4 * 2;
      values[i] = is_seen ? values[i] : with;
    }
  }

  static INLINE void add_rows(HeadAccumulators<C>& acc, const Scores<kChunk>& weights, u32 chunk) {
    Fragments<C.chunk> a;
    narrow<kChunk>(a, weights);
    UNROLL
    for (int k = 0; k < C.chunk / 16; ++k) {
      UNROLL
      for (int n = 0; n < C.output_size(0) / 16; ++n) {
        u32 b[4];
        load_square<C.step, true>(b, chunk, 16 * k, 16 * n, lane_id() % 16, lane_id() / 16 * 8);
        mma_16x16<C.element>(acc + 8 * n, a[k], b);
      }
    }
  }

  // The four lanes of a row search its list together.
  INLINE bool lists(int h, int block, int keys) const {
    const int* const entries = lists_.of(rows_.sequence, rows_.key_head, token(h));
    bool is_found = false;
    if (keys > 0) {
#pragma unroll 4
      for (int i = lane_id() % 4; i < C.count; i += 4) is_found |= __ldg(entries + i) == block;
    }
    return (__ballot_sync(kAllLanes, is_found) >> (lane_id() & ~3) & 0xf) != 0;
  }

  // A row's delta is dO . O, less the gradient of its log-sum-exp.
  INLINE void find_terms(OwnMatrix<C, 1>& gradients, float (&lse2)[2], float (&delta)[2]) const {
    using Value = Number<C.element>;
    float products[2] = {};
    UNROLL
    for (int k = 0; k < OwnMatrix<C, 1>::kSteps; ++k) {
      u32 o[4];
      u32 d_o[4];
      OwnMatrix<C, 1>::read(o, {input(operands_.o, 0), input(operands_.o, 1)}, k);
      gradients.get(d_o, k);
      UNROLL
      for (int i = 0; i < 4; ++i) {
        products[i % 2] += Value::widen(o[i]) * Value::widen(d_o[i]) +
                           Value::widen(o[i] >> 16) * Value::widen(d_o[i] >> 16);
      }
    }
    UNROLL
    for (int h = 0; h < 2; ++h) {
      const auto of_row = [&](const void* values) {
        return values != nullptr && counts(h) ? static_cast<const float*>(values)[lse_index(h)] : 0;
      };
      lse2[h] = of_row(operands_.lse) * float(kLog2E);
      delta[h] = sum_of_quad(products[h]) - of_row(operands_.d_lse);
    }
  }

  // Of the thread's row `h`.
  INLINE int row(int h) const {
    return threadIdx.x / kWarpSize * kStripRows + lane_id() / 4 + 8 * h;
  }
  INLINE int token(int h) const { return rows_.token_of(row(h)); }
  INLINE int head(int h) const { return rows_.head_of(row(h)); }
  INLINE int reach(int h) const { return reach_of<C>(rows_.sequence, token(h)); }
  INLINE bool counts(int h) const { return token(h) < rows_.sequence.queries.length; }
  INLINE bool is_written(int h) const { return token(h) < rows_.sequence.queries.capacity; }
  INLINE i64 lse_index(int h) const {
    return operands_.lse_index<C>(rows_.sequence, head(h), token(h));
  }
  INLINE u16* output(const Tensor& tensor, int h) const {
    const Sequence& s = rows_.sequence;
    return is_written(h) ? tensor.row(s.slot, head(h), s.queries.first + token(h)) : nullptr;
  }
  INLINE const u16* input(const Tensor& tensor, int h) const {
    return counts(h) ? output(tensor, h) : nullptr;
  }

  const AttentionOperands& operands_;
  const TokenLists& lists_;
  const RowTile<C>& rows_;
  const int warp_;
  const float scale2_;
  int seen_[2];  // of the step's keys, by each row
  StepRing<C> ring_;
};

template <TokenConfig C>
INLINE void token_walk(const AttentionOperands& operands, const TokenLists& lists,
                       const KeySources& sources, const Inversion& inversion = {}) {
  const int warp = from_lane(threadIdx.x / kWarpSize, 0);
  if constexpr (C.splits > 1) let_next_kernel_start();
  if (blockIdx.z == 0) fill_unreached<C, C.warps() + 1>(operands, warp);
  const RowTile<C> rows(operands);
  if (rows.token_of(0) >= rows.sequence.queries.capacity) return;
  // The consumers read it again after their walk, and so spend no registers on it.
  constexpr int kOffset = C.row_tile_offset();
  auto& shared_rows = *reinterpret_cast<RowTile<C>*>(shared_memory + kOffset);
  if (threadIdx.x == 0) shared_rows = rows;
  StepRing<C>::init();
  if (warp == C.warps()) {
    UnionProducer<C>(operands, lists, sources, rows).run();
  } else if constexpr (C.role == Role::output) {
    TokenStrip<C>(operands, lists, shared_rows, warp).forward();
  } else {
    TokenStrip<C>(operands, lists, shared_rows, warp).backward(inversion);
  }
}

}  // namespace kernels
