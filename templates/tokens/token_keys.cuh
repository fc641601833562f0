// dK and dV of attention with blocks for each token. A CTA holds a tile of a block's keys, and
// gathers the rows of the tokens in the block's inverted list, or in a part of that. The gathering
// is the limit, so it has no producer, and two CTAs on an SM hide each other's waits.
#pragma once

#include "templates/attention/copied.cuh"
#include "templates/attention/unreached.cuh"
#include "templates/common/weight_tile.cuh"
#include "templates/tokens/lists.cuh"

namespace kernels {

struct KeyJob {
  const int* tokens;
  int rows;
  int part;    // -1 for a whole list
  int offset;  // of the tile in its block
};

template <TokenConfig C>
class KeyTile {
 public:
  INLINE KeyTile(const AttentionOperands& operands, const Inversion& inversion,
                 const KeyBlock<C>& block, const KeyJob& job)
      : operands_(operands),
        inversion_(inversion),
        block_(block),
        job_(job),
        first_key_(block.first_key + job.offset),
        scale2_(operands.scale() * float(kLog2E)) {}

  INLINE void run() const {
    if (job_.rows > 0) {
      copy_own<0>(operands_.k);
      copy_own<1>(operands_.v);
    }
    if constexpr (C.walks_twice()) {
      gradients<true, false>();
      gradients<false, true>();
    } else {
      gradients<true, true>();
    }
  }

 private:
  static constexpr int kThreads = 2 * C.tile;
  static constexpr int kRows = C.rows_offset(0, 0);
  static constexpr int kTerms = C.terms_offset(0);

  template <bool OfKeys, bool OfValues>
  INLINE void gradients() const {
    HeadAccumulators<C> of_keys = {};
    HeadAccumulators<C, 1> of_values = {};
    const int steps = from_lane((job_.rows + C.step - 1) / C.step, 0);
#pragma unroll 1
    for (int ahead = 0; steps > 0 && ahead < C.stages - 1; ++ahead) gather(ahead);
#pragma unroll 1
    for (int number = 0; number < steps; ++number) {
      const u32 stage = u32(number) % C.stages;
      wait_for_copies<C.stages - 2>();
      if constexpr (C.wgmma) fence_shared_for_tma();
      __syncthreads();
      Scores<C> weights;
      Scores<C> slopes;
      if constexpr (!C.wgmma) gather(number + C.stages - 1);
      start_scores<0>(weights, stage);
      if (OfKeys) start_scores<1>(slopes, stage);
      if constexpr (C.wgmma) {
        gather(number + C.stages - 1);
        wait_for(weights, slopes);
      }
      differentiate<OfKeys>(weights, slopes, stage);
      if constexpr (C.wgmma) {
        Fragments<C.step> narrow_slopes;
        Fragments<C.step> narrow_weights;
        narrow<C>(narrow_slopes, slopes);
        narrow<C>(narrow_weights, weights);
        start_sum(of_keys, narrow_slopes, matrix(stage, 0));
        start_sum(of_values, narrow_weights, matrix(stage, 1));
        wgmma_commit();
        wait_for(of_keys, of_values);
      } else {
        if (OfKeys) add_weighted<C>(of_keys, slopes, matrix(stage, 0));
        if (OfValues) add_weighted<C, 1>(of_values, weights, matrix(stage, 1));
      }
    }
    wait_for_copies<0>();
    if constexpr (C.walks_twice()) __syncthreads();
    if (OfKeys) store<0>(of_keys, operands_.d_k, operands_.scale());
    if (OfValues) store<1>(of_values, operands_.d_v, 1);
  }

  static INLINE u32 matrix(u32 stage, int which) {
    return kRows + (2 * stage + which) * C.step_bytes();
  }
  static INLINE RowTerms* terms(u32 stage) {
    return reinterpret_cast<RowTerms*>(shared_memory + kTerms) + stage * C.step;
  }
  // The thread's, in the tile.
  static INLINE int key(int h) { return threadIdx.x / kWarpSize * 16 + lane_id() / 4 + 8 * h; }

  // These copies end with the first step's.
  template <int Matrix>
  INLINE void copy_own(const Tensor& from) const {
    const Sequence& s = block_.sequence;
    copy_rows<C, Matrix, C.tile, C.tile>(
        Matrix * C.tile_bytes(), from.row(s.slot, block_.key_head, s.keys.first + first_key_),
        from.token_stride, s.keys.length - first_key_);
  }

  // Eight threads take a row. One past the list's end is zeros, and so sees no key.
  INLINE void gather(u32 number) const {
    constexpr int kRowsAtOnce = kThreads / 8;
    const Sequence& s = block_.sequence;
    const u32 stage = number % C.stages;
    const int col = threadIdx.x % 8 * 8;
    UNROLL
    for (int i = 0; i < C.step / kRowsAtOnce; ++i) {
      const int place = i * kRowsAtOnce + threadIdx.x / 8;
      const bool present = number * C.step + place < job_.rows;
      const u32 row = present ? number * C.step + place : 0;
      const int token = __ldg(job_.tokens + row / C.group());
      const int head = block_.key_head * C.group() + row % C.group();
      const auto copy_row = [&](int which, int size, const Tensor& tensor) {
        const u16* const from = tensor.row(s.slot, head, s.queries.first + token) + col;
        UNROLL
        for (int first = 0; first < size; first += 64) {
          copy_or_clear<64, 8>(matrix(stage, which) + first * C.step * 2, place, col, from + first,
                               present && (size % 64 == 0 || first + col < size));
        }
      };
      copy_row(0, C.size_of(0), operands_.q);
      copy_row(1, C.size_of(1), operands_.d_o);
      if (col == 0) {
        copy_async<16>(shared_address(terms(stage) + place),
                       inversion_.terms<C>(operands_, s) + i64{token} * C.heads + head, present);
      }
    }
    commit_copies();
  }

  // Of the own and the gathered matrix with that number.
  template <int Matrix>
  static INLINE void start_scores(Scores<C>& scores, u32 stage) {
    if constexpr (C.wgmma) {
      const auto part = [](u32 offset, int rows, int k) {
        return tile_descriptor<128>(descriptor_address(shared_address(shared_memory) + offset) +
                                    k / 4 * rows * 8 + k % 4 * 2);
      };
      const u32 own = Matrix * C.tile_bytes();
      const u32 gathered = matrix(stage, Matrix);
      wgmma_fence();
      wgmma<C.element, C.step, false, false, Into::nothing>(scores, part(own, C.tile, 0),
                                                            part(gathered, C.step, 0));
      UNROLL
      for (int k = 1; k < C.size_of(Matrix) / 16; ++k)
        wgmma<C.element, C.step>(scores, part(own, C.tile, k), part(gathered, C.step, k));
      wgmma_commit();
    } else {
      UNROLL
      for (float& score : scores) score = 0;
      const auto own = [](u32(&to)[4], int k) {
        load_square<C.tile>(to, Matrix * C.tile_bytes(), threadIdx.x / kWarpSize * 16, 16 * k,
                            lane_id() % 16, lane_id() / 16 * 8);
      };
      add_scores<C, Matrix>(scores, own, matrix(stage, Matrix));
    }
  }

  template <int Size>
  static INLINE void start_sum(float (&acc)[Size], Fragments<C.step>& factors, u32 gathered) {
    using Tile = WeightTile<TileShape{C.width(), C.step, true}>;
    const u32 start = Tile::address16(shared_address(shared_memory) + gathered, 0);
    pin_registers(acc);
    UNROLL
    for (int k = 0; k < C.step / 16; ++k) pin_registers(factors[k]);
    wgmma_fence();
    UNROLL
    for (int k = 0; k < C.step / 16; ++k)
      wgmma<C.element, 2 * Size, true>(acc, factors[k], Tile::descriptor(start, k));
  }

  template <int First, int Second>
  static INLINE void wait_for(float (&first)[First], float (&second)[Second]) {
    wgmma_wait<0>();
    pin_registers(first);
    pin_registers(second);
  }

  // P = exp(S - lse), and dS = P (dP - delta). What is not seen may be anything.
  template <bool HasSlopes>
  INLINE void differentiate(Scores<C>& weights, Scores<C>& slopes, u32 stage) const {
    UNROLL
    for (int i = 0; i < C.step / 2; ++i) {
      const RowTerms row = terms(stage)[i / 4 * 8 + lane_id() % 4 * 2 + i % 2];
      const bool is_seen = first_key_ + key(row_of(i)) < row.reach;
      const float weight = fast_exp2(fmaf(weights[i], scale2_, -row.lse2));
      weights[i] = is_seen ? weight : 0;
      if (HasSlopes) slopes[i] = is_seen ? weight * (slopes[i] - row.delta) : 0;
    }
  }

  template <int Output>
  INLINE void store(const HeadAccumulators<C, Output>& acc, const Tensor& to, float factor) const {
    const Sequence& s = block_.sequence;
    UNROLL
    for (int h = 0; h < 2; ++h) {
      const bool is_padding = !s.is_invalid() && first_key_ + key(h) >= s.keys.length;
      if (job_.part >= 0) {
        store_row<C, Output>(
            inversion_.partial<C>(job_.part, job_.offset + key(h)) + Output * C.head_size, acc, h,
            factor, is_padding);
      } else {
        store_row<C, Output>(block_.output(to, first_key_ + key(h)), acc, h,
                             s.is_invalid() ? not_a_number() : factor, is_padding);
      }
    }
  }

  const AttentionOperands& operands_;
  const Inversion& inversion_;
  const KeyBlock<C>& block_;
  const KeyJob& job_;
  const int first_key_;
  const float scale2_;
};

// The grid has room for the most parts that there can be, and then for each list.
template <TokenConfig C>
INLINE void token_keys(const AttentionOperands& operands, const Inversion& inversion) {
  constexpr int kTiles = C.block / C.tile;
  fill_unreached<C, C.warps()>(operands, threadIdx.x / kWarpSize);
  const u32 index = blockIdx.x / kTiles;
  const bool is_part = index < inversion.max_parts;
  if (is_part && index >= inversion.counters().parts) return;
  const u32 number = is_part ? inversion.list_of_part(index) : index - u32(inversion.max_parts);
  const InvertedList list = inversion.list(number);
  if (!is_part && list.length > inversion.part_tokens) return;
  const int skipped = is_part ? (index - list.first_part) * int(inversion.part_tokens) : 0;
  const KeyJob job{inversion.tokens() + list.first + skipped,
                   min(list.length - skipped, int(inversion.part_tokens)) * C.group(),
                   is_part ? int(index) : -1, int(blockIdx.x % kTiles * C.tile)};
  const KeyBlock<C> block(operands, number);
  KeyTile<C>(operands, inversion, block, job).run();
}

}  // namespace kernels
