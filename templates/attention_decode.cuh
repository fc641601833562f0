// A few queries against a paged cache, for sm_80 and later. A CTA is one warp. Its rows are the
// queries of the heads that share their keys, and it takes every `splits`-th piece of their list,
// which stays even whatever the length hides. With several splits, attention_join ends the work.
#pragma once

#include "templates/attention/copied.cuh"
#include "templates/attention/partials.cuh"
#include "templates/ptx/grid.cuh"

namespace kernels {

struct Pages {
  const void* page_table;
  i64 page_table_pitch;
  i64 pages;
};

// The queries lie in one row of blocks, or in two. The tag is the page.
template <AttentionConfig C>
struct DecodeRoute {
  const Sequence& sequence;
  const AttentionLists& tables;
  const Pages& cache;
  int head;

  INLINE int mask_row(int query) const {
    const int position = query + sequence.keys.length - sequence.queries.length;
    return max(0, min(position - C.first_position, C.own_tokens - 1));
  }
  INLINE int list_of(int query) const {
    return u32(mask_row(query)) / C.list_span - u32(mask_row(0)) / C.list_span;
  }
  INLINE u32 hidden_bit(int list) const { return 1U << (kHiddenShift + list); }

  INLINE int lists() const { return 1 + list_of(last_own()); }
  INLINE List list(int i) const {
    List found = tables.of<C>(sequence.index, head, mask_row(i == 0 ? 0 : last_own()));
    if (lists() > 1) found.hidden = hidden_bit(1 - i);
    return found;
  }
  INLINE int first_own() const { return 0; }
  INLINE int last_own() const { return C.queries == 1 ? 0 : sequence.queries.length - 1; }
  INLINE int tag(int /*list*/, int token) const {
    const int page = static_cast<const int*>(
        cache.page_table)[sequence.index * cache.page_table_pitch + u32(token) / C.page_size];
    return page < cache.pages ? page : -1;
  }
};

template <AttentionConfig C>
INLINE void attention_decode(const AttentionOperands& operands, const AttentionLists& lists,
                             const Pages& cache) {
  constexpr int kPacked = C.packed_heads();
  let_next_kernel_start();
  wait_for_previous_kernel();
  const Sequence sequence = operands.sequence(blockIdx.z);
  const int first_head = blockIdx.x / C.row_tiles() * kPacked;
  const DecodeRoute<C> route{sequence, lists, cache, first_head};

  ForwardStrip<C> own;
  Sight<C> sight{edges_of<C>(sequence)};
  int heads[2];
  UNROLL
  for (int h = 0; h < 2; ++h) {
    const int row = blockIdx.x % C.row_tiles() * kStripRows + lane_id() / 4 + 8 * h;
    heads[h] = first_head + row % kPacked;
    sight.own[h] = row / kPacked;
    sight.hidden_bit[h] = route.hidden_bit(route.list_of(min(sight.own[h], route.last_own())));
    own.load_queries(h, sight.own[h] < sequence.queries.room
                            ? operands.q.row(sequence.index, heads[h], sight.own[h])
                            : nullptr);
  }

  const float scale2 = operands.scale() * kLog2OfE;
  Walk<C, DecodeRoute<C>, C.splits> walk(route, sequence, blockIdx.y);
  for_each_step<C>(
      walk, route.hidden_bit(0) | route.hidden_bit(1),
      [&](const CopiedStep<C>& step, int piece, Visit visit) {
        const int start = start_of(visit.word);
        UNROLL
        for (int which = 0; which < 2; ++which) {
          step.copy_piece(which, piece, which == 0 ? operands.k : operands.v, visit.tag,
                          first_head / C.group(), u32(start) % C.page_size,
                          sequence.keys.length - start);
        }
      },
      [&](const CopiedStep<C>& step, bool is_cut) { own.add(step, is_cut, sight, scale2); });

  UNROLL
  for (int h = 0; h < 2; ++h) {
    const int query = sight.own[h];
    const bool is_written = query < sequence.queries.room;
    const auto last = own.softmax.end(h, query < sequence.queries.length);
    const i64 row = operands.lse_index(sequence, C.heads, heads[h], query);
    if constexpr (C.splits == 1) {
      store_row<C>(is_written ? operands.o.row(sequence.index, heads[h], query) : nullptr, own.sums,
                   h, last.factor, last.is_empty);
      if (is_written && operands.lse != nullptr && lane_id() % 4 == 0)
        static_cast<float*>(operands.lse)[row] = last.lse2 * kLogOf2;
    } else if (is_written) {
      float* const to = partial<C>(operands, row, blockIdx.y);
      UNROLL
      for (int j = 0; j < C.head_size / 8; ++j) {
        const float* const pair = own.sums + 4 * j + 2 * h;
        reinterpret_cast<float2*>(to)[4 * j + lane_id() % 4] =
            last.is_empty ? float2{} : float2{pair[0] * last.factor, pair[1] * last.factor};
      }
      if (lane_id() % 4 == 0) to[C.head_size] = last.lse2;
    }
  }
}

}  // namespace kernels
