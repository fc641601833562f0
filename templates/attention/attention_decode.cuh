// A few queries against a paged cache, for sm_80 and later. A CTA's rows are the queries of the
// heads that share their keys. Their list is split over all warps of `splits` CTAs. A CTA joins its
// warps' partials in shared memory, and if there are several, their cluster or attention_join ends
// the work.
#pragma once

#include "templates/attention/copied.cuh"
#include "templates/attention/list_check.cuh"
#include "templates/ptx/grid.cuh"

namespace kernels {

struct Pages {
  const void* page_table;
  i64 page_table_pitch;
  i64 pages;
  const TensorMap* streamed;  // K and V for load_rows(), if they come by TMA
  const TensorMap* streamed_second;
};

// The queries lie in one row of blocks, or in two. The tag is the page.
template <AttentionConfig C>
struct DecodeRoute {
  const Sequence& sequence;
  const AttentionLists& tables;
  const Pages& cache;
  int head;
  mutable bool has_fault = false;  // this lane met a faulty list, or a page past the last

  INLINE int mask_row(int query) const {
    const int position = query + sequence.keys.length - sequence.queries.length;
    return max(0, min(position - C.first_position, C.own_tokens - 1));
  }
  INLINE int list_of(int query) const {
    return u32(mask_row(query)) / C.list_span - u32(mask_row(0)) / C.list_span;
  }
  INLINE u32 hidden_bit(int list) const { return 1U << (kHiddenShift + list); }

  INLINE int lists() const { return (1 + list_of(last_own())) * C.list_kinds(); }
  INLINE List list(int i) const {
    const int row = i / C.list_kinds();
    List found = tables.of<C>(sequence.index, head, mask_row(row == 0 ? 0 : last_own()),
                              i % C.list_kinds() != 0);
    if (lists() > C.list_kinds()) found.hidden |= hidden_bit(1 - row);
    return found;
  }
  INLINE u32 offset(int /*list*/) const { return Team<C>::number() * C.splits + blockIdx.y; }
  INLINE u32 stride() const { return C.slices * C.splits; }
  INLINE int first_own() const { return 0; }
  INLINE int last_own() const { return C.queries == 1 ? 0 : sequence.queries.length - 1; }
  INLINE int tag(int /*list*/, int token) const {
    const int page = static_cast<const int*>(
        cache.page_table)[sequence.index * cache.page_table_pitch + u32(token) / C.page_size];
    has_fault |= page >= cache.pages;
    return page < cache.pages ? page : -1;
  }

  // One warp's NaNs spoil the joined row, so this is left to the last, which has the fewest chunks.
  // It uses the memory of its pipeline.
  INLINE void check_lists() const {
    if (offset(0) + 1 != stride() || sequence.queries.length <= 0) return;
#pragma unroll 1
    for (int row = 0; row <= list_of(last_own()); ++row) {
      has_fault |= is_faulty_row<C, 2 * C.stages * C.step_bytes() / 4>(
          tables, sequence, head, mask_row(row == 0 ? 0 : last_own()),
          reinterpret_cast<u32*>(shared_memory + Team<C>::memory()));
    }
    if constexpr (C.tma) fence_shared_for_tma();
  }
};

// One of a CTA's 16.
template <AttentionConfig C>
struct DecodeRow {
  int head;
  int query;

  INLINE explicit DecodeRow(u32 row) {
    row += blockIdx.x % C.row_tiles() * kStripRows;
    head = first_head() + row % C.packed_heads();
    query = row / C.packed_heads();
  }

  static INLINE int first_head() { return blockIdx.x / C.row_tiles() * C.packed_heads(); }
};

// Where the CTAs of a cluster send each other their partials. It lies behind the pipelines.
template <AttentionConfig C>
struct DecodeInbox {
  static constexpr int kOffset = C.slices * Team<C>::kBytes;

  static INLINE Barrier& landed() {
    return *reinterpret_cast<Barrier*>(shared_memory + kOffset + C.inbox_bytes() - 16);
  }
  static INLINE float* partial(int row, int split) {
    return reinterpret_cast<float*>(shared_memory + kOffset) +
           (row / C.splits * C.splits + split) * C.partial_floats();
  }

  // All threads call this.
  static INLINE void open() {
    if (threadIdx.x == 0) {
      const int own_rows = (C.decode_rows() + C.splits - 1 - blockIdx.y) / C.splits;
      landed().init(1);
      landed().arrive_expecting(own_rows * C.splits * (C.joined_size() + 1) * sizeof(float));
      fence_barrier_init();
    }
    __syncwarp();
    arrive_at_cluster();
  }

  static INLINE void send_to_owner(int row, const JoinedRow<C>& own) {
    const u32 address = shared_address(partial(row, blockIdx.y));
    send(row % C.splits, address + lane_id() * sizeof(own.acc), own.acc.at, landed());
    const float lse2[] = {own.lse2};
    if (lane_id() == 0)
      send(row % C.splits, address + C.joined_size() * sizeof(float), lse2, landed());
  }
};

// Each warp's partials take the place of its pipeline.
template <AttentionConfig C>
INLINE void end_decoding(const ForwardStrip<C>& own, const AttentionOperands& operands,
                         const Sequence& sequence, bool is_invalid) {
  constexpr int kRows = C.decode_rows();
  constexpr int kPitch = Team<C>::kBytes / sizeof(float);
  static_assert(kRows * C.partial_floats() <= kPitch, "the partials do not fit");
  float* const partials = reinterpret_cast<float*>(shared_memory);
  __syncwarp();
  UNROLL
  for (int h = 0; 8 * h < kRows; ++h) {
    const int row = lane_id() / 4 + 8 * h;
    const float sink2 = own.softmax.sink2(operands, sequence.index, DecodeRow<C>(row).head,
                                          Team<C>::number() == 0 && blockIdx.y == 0);
    const auto last =
        own.softmax.end(h, DecodeRow<C>(row).query < sequence.queries.length, is_invalid, sink2);
    if (row < kRows) {
      own.softmax.store_partial(partials + Team<C>::number() * kPitch + row * C.partial_floats(),
                                own.acc, h, last);
    }
  }
  __syncthreads();
  const auto joined = [&](int row) {
    return JoinedRow<C>::template of<C.slices, 1>(partials + row * C.partial_floats(), kPitch, 0);
  };
  const auto finish = [&](int row, const JoinedRow<C>& whole) {
    const auto [head, query] = DecodeRow<C>(row);
    if (query >= sequence.queries.capacity) return;
    const i64 index = operands.lse_index<C>(sequence, head, query);
    if constexpr (C.splits == 1 || C.clustered) {
      whole.store(operands.o.row(sequence.index, head, query), C.output_size(0));
      whole.store_lse(operands, index);
    } else {
      whole.store_partial(partial<C>(operands, index, blockIdx.y));
    }
  };
  if constexpr (C.clustered) {
    using Inbox = DecodeInbox<C>;
    wait_for_cluster();
#pragma unroll 2
    for (int row = Team<C>::number(); row < kRows; row += C.slices)
      Inbox::send_to_owner(row, joined(row));
#pragma unroll 1
    for (int row = Team<C>::number() * C.splits + blockIdx.y; row < kRows;
         row += C.slices * C.splits) {
      Inbox::landed().wait(0);
      finish(row,
             JoinedRow<C>::template of<C.splits, 1>(Inbox::partial(row, 0), C.partial_floats(), 0));
    }
  } else {
#pragma unroll 2
    for (int row = Team<C>::number(); row < kRows; row += C.slices) finish(row, joined(row));
  }
}

template <AttentionConfig C>
INLINE void attention_decode(const AttentionOperands& operands, const AttentionLists& lists,
                             const Pages& cache) {
  if constexpr (C.tma) {
    prefetch_map(cache.streamed);
    prefetch_map(cache.streamed_second);
  }
  let_next_kernel_start();
  // synccheck loses track of barriers that are made after the arrival at the cluster's.
  if constexpr (C.tma) open_steps<C>();
  if constexpr (C.clustered) DecodeInbox<C>::open();
  if constexpr (!C.early) wait_for_previous_kernel();
  const Sequence sequence = operands.sequence<C>(blockIdx.z);
  const DecodeRoute<C> route{sequence, lists, cache, DecodeRow<C>::first_head()};

  ForwardStrip<C> own;
  Sight<C> sight{masking_of<C>(sequence)};
  if constexpr (C.mods_keys()) {
    sight.operands = &operands;
    sight.sequence = sequence.index;
  }
  UNROLL
  for (int h = 0; h < 2; ++h) {
    const int query = DecodeRow<C>(lane_id() / 4 + 8 * h).query;
    sight.own[h] = query;
    if constexpr (C.mods_keys()) sight.head[h] = DecodeRow<C>(lane_id() / 4 + 8 * h).head;
    sight.hidden_bit[h] = route.hidden_bit(route.list_of(min(query, route.last_own())));
  }
  bool has_queries = false;
  const auto need_queries = [&] {
    if (has_queries) return;
    has_queries = true;
    if constexpr (C.early) wait_for_previous_kernel();
    UNROLL
    for (int h = 0; h < 2; ++h) {
      const auto [head, query] = DecodeRow<C>(lane_id() / 4 + 8 * h);
      own.load_queries(h, query < sequence.queries.capacity
                              ? operands.q.row(sequence.index, head, query)
                              : nullptr);
    }
  };
  if constexpr (!C.early) need_queries();

  if constexpr (C.checks_lists()) route.check_lists();

  const float scale2 = operands.scale() * float(kLog2E);
  Walk<C, DecodeRoute<C>> walk(route, sequence);
  for_each_step<C>(
      walk, route.hidden_bit(0) | route.hidden_bit(1),
      [&](const CopiedStep<C>& step, int chunk, Visit visit) {
        const int head = route.head / C.group();
        const int token = u32(start_of(visit.word)) % C.page_size;
        const int present = sequence.keys.length - start_of(visit.word);
        if (C.early && present < C.chunk + sequence.queries.length) need_queries();
        if constexpr (C.tma) {
          step.load_chunk(0, chunk, cache.streamed, visit.tag, head, token, present);
          step.load_chunk(1, chunk, cache.streamed_second, visit.tag, head, token, present);
        } else {
          step.copy_chunk(0, chunk, operands.k, visit.tag, head, token, present);
          step.copy_chunk(1, chunk, operands.v, visit.tag, head, token, present);
        }
      },
      [&](const CopiedStep<C>& step, bool needs_mask) {
        if constexpr (C.early) need_queries();
        own.add(step, needs_mask, sight, scale2);
      });
  if constexpr (C.early) wait_for_previous_kernel();
  end_decoding<C>(own, operands, sequence,
                  __any_sync(kAllLanes, route.has_fault || sequence.is_invalid()));
}

}  // namespace kernels
