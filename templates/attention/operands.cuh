// Attention's operands, as problem/ops/attention.h describes them, and the jobs that they make.
#pragma once

#include "templates/attention/attention_config.cuh"
#include "templates/ptx/math.cuh"

namespace kernels {

struct Tensor {
  const void* data;
  i64 sequence_stride;
  i64 head_stride;
  i64 token_stride;

  INLINE u16* row(int slot, int head, int token) const {
    return static_cast<u16*>(const_cast<void*>(data)) + slot * sequence_stride +
           head * head_stride + token * token_stride;
  }
};

// What the gradients of K and V need of two neighbouring queries.
struct alignas(16) TermPair {
  float lse2[2];  // to the base 2
  float delta[2];
};

struct AttentionOperands {
  Tensor q, k, v, o, d_o, d_q, d_k, d_v;
  void* lse;
  const void* d_lse;
  const void* query_lengths;
  const void* key_lengths;
  i64 sequences;
  i64 queries;
  i64 keys;
  i64 query_tokens;
  i64 key_tokens;
  i64 packed;
  i64 scale_bits;
  i64 scratch_tokens;
  void* workspace;
  const void* query_starts;
  const void* key_starts;
  const void* mod_tensors[kModTensors];
  i64 mod_words[kModWords];

  INLINE float scale() const { return static_cast<float>(__longlong_as_double(scale_bits)); }

  INLINE Lengths lengths(bool of_keys) const {
    return {static_cast<const int*>(of_keys ? key_lengths : query_lengths),
            packed != 0,
            static_cast<int>(sequences),
            static_cast<int>(of_keys ? keys : queries),
            static_cast<int>(of_keys ? key_tokens : query_tokens),
            static_cast<const int*>(of_keys ? key_starts : query_starts)};
  }

  template <AttentionConfig C>
  INLINE Sequence sequence(int index) const {
    constexpr AttentionConfig kConfig = C;
    return kConfig.sequence(index, lengths(false), lengths(true));
  }

  template <AttentionConfig C>
  INLINE i64 lse_index(const Sequence& s, int head, int query) const {
    if constexpr (C.starts) query = s.queries.place(query, true);
    return query + (packed != 0 ? head * query_tokens + s.queries.first
                                : (i64{s.index} * C.heads + head) * queries);
  }

  // Those of the sequence's first two queries.
  INLINE TermPair* terms(const Sequence& s, int head) const { return terms(head) + first_terms(s); }
  INLINE i64 first_terms(const Sequence& s) const {
    return (packed != 0 ? s.queries.first : s.index * queries) / 2 + s.index * (kTermSlack / 2);
  }
  INLINE TermPair* terms(int head) const {
    return reinterpret_cast<TermPair*>(static_cast<char*>(workspace) + kCounterBytes) +
           head * (scratch_tokens / 2);
  }
};

template <AttentionConfig C>
INLINE Tensor output_tensor(const AttentionOperands& operands, int number) {
  if constexpr (C.owns_keys()) return number == 0 ? operands.d_k : operands.d_v;
  return C.role == Role::output ? operands.o : operands.d_q;
}

template <AttentionConfig C>
INLINE int output_size(int number) {
  constexpr int kFirst = C.output_size(0);
  constexpr int kSecond = C.output_size(1);
  return number == 0 ? kFirst : kSecond;
}

constexpr u32 kPartialBit = 1U << 22;  // of a chunk's word: the mod's mask applies

struct List {
  const u32* words;
  u32 count;
  bool overflows = false;  // the caller's count is more than the list's capacity
  u32 hidden = 0;          // is added to each of its words
};

struct AttentionLists {
  const u32* order;
  const u32* starts;
  const u32* words;
  // Lists in the call. Those of queries have counts, and a capacity each. Those of keys have
  // starts, and share the capacity.
  const void* bounds;
  const void* indices;
  i64 list_sequences;
  i64 capacity;
  const void* full_bounds;
  const void* full_indices;
  i64 full_capacity;
  i64 split_jobs;       // of each sequence
  i64 split_sequences;  // the most whose parts fit the workspace

  template <AttentionConfig C>
  INLINE List of(int sequence, int head, int own_token, bool is_full = false) const {
    List list = is_full
                    ? find<C>(sequence, head, own_token, full_bounds, full_indices, full_capacity)
                    : find<C>(sequence, head, own_token, bounds, indices, capacity);
    if (C.mods_mask && !is_full) list.hidden = kPartialBit;
    return list;
  }

  // In all the lists of keys that a head has.
  template <AttentionConfig C>
  INLINE i64 blocks_of(int sequence, int head) const {
    const u32 row = u32(head) / C.heads_per_mask * C.lists();
    if constexpr (C.lists_in_call) {
      const auto between = [&](const void* all, i64 most) {
        const i64 index = first_list<C>(sequence) + row;
        return i64{bound(all, index + C.lists(), most) - bound(all, index, most)};
      };
      return between(bounds, capacity) + (C.full_lists ? between(full_bounds, full_capacity) : 0);
    } else {
      return starts[row + C.lists()] - starts[row];
    }
  }

  template <AttentionConfig C>
  INLINE i64 first_list(int sequence) const {
    return list_sequences > 1 ? sequence * (i64{C.heads} / C.heads_per_mask * C.lists()) : 0;
  }

  static INLINE int bound(const void* bounds, i64 index, i64 capacity) {
    return max(0, min(static_cast<const int*>(bounds)[index], static_cast<int>(capacity)));
  }

  template <AttentionConfig C>
  INLINE List find(int sequence, int head, int own_token, const void* bounds, const void* indices,
                   i64 capacity) const {
    const u32 row = u32(head) / C.heads_per_mask * C.lists() + u32(own_token) / C.list_span;
    if constexpr (C.lists_in_call) {
      const i64 index = first_list<C>(sequence) + row;
      const int own = bound(bounds, index, capacity);
      const auto* all = static_cast<const u32*>(indices);
      if constexpr (C.owns_keys()) {
        return {all + own, u32(max(0, bound(bounds, index + 1, capacity) - own))};
      } else {
        return {all + index * capacity, u32(own),
                static_cast<const int*>(bounds)[index] > static_cast<int>(capacity)};
      }
    } else {
      const u32 first = __ldg(starts + row);
      return {words + first, __ldg(starts + row + 1) - first};
    }
  }
};

// A tile of own tokens of one head, with all of its list or a part.
template <AttentionConfig C>
struct Job {
  Sequence sequence;
  int head;
  int start;
  int part;  // counted over all jobs that are split, or -1

  INLINE bool is_part() const { return C.splits > 1 && part >= 0; }
  INLINE const Extent& own() const { return C.owns_keys() ? sequence.keys : sequence.queries; }
  INLINE const Extent& streamed() const { return C.owns_keys() ? sequence.queries : sequence.keys; }

  static INLINE u32 tiles(const AttentionOperands& operands) {
    return (static_cast<u32>(C.owns_keys() ? operands.keys : operands.queries) + C.tile - 1) /
           C.tile;
  }
  // A call of another length, or with more sequences than were planned for, splits none.
  static INLINE u32 split_jobs(const AttentionOperands& operands, const AttentionLists& lists) {
    return C.splits > 1 && tiles(operands) == C.tiles() &&
                   operands.sequences <= lists.split_sequences
               ? static_cast<u32>(lists.split_jobs)
               : 0;
  }
  static INLINE u32 per_sequence(const AttentionOperands& operands, const AttentionLists& lists) {
    return tiles(operands) * C.own_heads() + split_jobs(operands, lists) * (C.splits - 1);
  }
  static INLINE u32 count(const AttentionOperands& operands, const AttentionLists& lists) {
    return per_sequence(operands, lists) * static_cast<u32>(operands.sequences);
  }

  // The planner's order is for the mask's own length. At others, causal masking decides it.
  static INLINE Job number(u32 n, const AttentionOperands& operands, const AttentionLists& lists) {
    const u32 per_head = tiles(operands);
    const u32 split = split_jobs(operands, lists);
    const u32 sequence = n / per_sequence(operands, lists);
    u32 index = n - sequence * per_sequence(operands, lists);
    const int part = index < split * C.splits ? int(sequence * split * C.splits + index) : -1;
    if (per_head == C.tiles()) {
      index = __ldg(lists.order + (part >= 0 ? index / C.splits : index - split * (C.splits - 1)));
    } else if (!C.owns_keys()) {
      index = per_head * C.own_heads() - 1 - index;
    }
    return {operands.sequence<C>(sequence), int(index / per_head), int(index % per_head * C.tile),
            part};
  }
};

INLINE u32 cta_number() { return blockIdx.y * gridDim.x + blockIdx.x; }

}  // namespace kernels
