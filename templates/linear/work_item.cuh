// How a split-K kernel begins, whose CTAs each take one work item, for one tile of tokens.
#pragma once

#include "templates/linear/linear.cuh"
#include "templates/linear/split_k_config.cuh"
#include "templates/ptx/grid.cuh"

namespace kernels {

struct SplitKTables {
  const u32* items;
  const u32* list;  // unless a kernel says otherwise, the column of each stored block
  const u32* heads;
  const u32* slots;  // where the values hold each block
  const u32* slot_heads;
};

// What a CTA works on. Below, `C` is a SplitKConfig with threads().
struct Task {
  i64 token;  // the first, which may lie past the batch
  u32 item;   // in a gated layer G's, and the next is U's of the same outputs
};

// Rasterisation. A row of the grid covers `C.group_m` tiles of tokens, and neighbours take one work
// item for each of them. For a batch with half as many tiles or fewer they close up, so that idle
// CTAs start last.
template <auto C>
INLINE Task find_task(const LinearOperands& operands) {
  const u32 last_tile = min((static_cast<u32>(operands.batch) - 1) / C.tokens, C.group_m - 1U);
  const int bits = 32 - __clz(last_tile);
  const u32 item = blockIdx.x >> bits;
  if (C.group_m > 1 && item >= gridDim.x / C.group_m) return {operands.batch, 0};
  return {(token_tile() * C.group_m + (blockIdx.x - (item << bits))) * C.tokens,
          item * C.epilogue.sides()};
}

// For a config that may have experts. Each has as many work items as the grid is wide.
template <auto C>
INLINE Task find_routed_task(LinearOperands& operands) {
  if constexpr (C.experts == 0) {
    return find_task<C>(operands);
  } else {
    static_assert(C.group_m == 1);
    const TokenTile tile = find_tokens<C, C.tokens, C.y_vector>(operands);
    return {tile.token, (tile.expert * gridDim.x + blockIdx.x) * C.epilogue.sides()};
  }
}

// Lane i gets the slot of the i-th block of this CTA's work item, if there are slots.
template <auto C>
INLINE u32 load_slot_head(const SplitKTables& tables, u32 index) {
  return C.has_slots ? __ldg(tables.slot_heads + i64{index} * kHeadWords + lane_id()) : 0;
}

// Lane i gets the i-th of the list's words for this CTA's work item.
INLINE u32 load_head(const SplitKTables& tables, u32 index) {
  return __ldg(tables.heads + i64{index} * kHeadWords + lane_id());
}

INLINE WorkItem load_item(const SplitKTables& tables, u32 index) {
  const uint4 words = __ldg(reinterpret_cast<const uint4*>(tables.items) + index);
  return {words.x, words.y, words.z, words.w};
}

INLINE WorkItem begin_item(const SplitKTables& tables, u32 index) {
  const WorkItem item = load_item(tables, index);
  let_next_kernel_start();
  return item;
}

// Whether the CTA has no products to compute. `item` is the one at `index`.
template <Epilogue Parts>
INLINE bool has_no_work(const SplitKTables& tables, u32 index, const WorkItem& item) {
  if constexpr (Parts.gated) return (item.count | __ldg(tables.items + 4 * (index ^ 1) + 1)) == 0;
  return item.count == 0;
}

template <auto C>
INLINE int tokens_from(const LinearOperands& operands, i64 token) {
  return static_cast<int>(min(operands.batch - token, i64{C.tokens}));
}

// With one tile of tokens, W is read once. Saying so pays only while W is most of what is read.
template <auto C>
INLINE bool reads_weights_once(const LinearOperands& operands) {
  return C.tokens <= 32 && static_cast<u32>(operands.batch) <= C.tokens;
}

constexpr Epilogue without_norm(Epilogue parts) {
  parts.norm = Norm::none;
  return parts;
}

// All that there is to do for an empty work item, or past the end of the batch. All threads call
// it.
template <auto C>
INLINE void store_empty_rows(const LinearOperands& operands, i64 token, const WorkItem& item) {
  constexpr Epilogue kParts = without_norm(C.epilogue);
  if (token >= operands.batch) return;
  const u32 per_token = item.outputs() / C.y_vector;
  const u32 count = per_token * tokens_from<C>(operands, token);
  wait_for_previous_kernel();
#pragma unroll 1
  for (u32 i = threadIdx.x; i < count; i += C.threads()) {
    store_outputs<C.element, kParts, C.y_vector>(operands, token + i / per_token,
                                                 item.first_output + i % per_token * C.y_vector,
                                                 [](int, int) { return 0.0f; });
  }
  if constexpr (C.next_norm != Norm::none) {
    __syncthreads();
    const u32 across = item.outputs() / kRun;
    const u32 runs = across * tokens_from<C>(operands, token);
#pragma unroll 1
    for (u32 i = threadIdx.x; i - lane_id() < runs; i += C.threads()) {
      const i64 own = token + i / across;
      const u32 first = output_of<kParts>(operands, item.first_output + i % across * kRun);
      operands.next_norm.leave<C.next_norm>(
          own, first,
          Run<C.element>::load(operands.y, own * operands.y_stride + first, i < runs ? kRun : 0),
          operands.next_norm.load_weights<C.element>(first), i < runs);
    }
  }
}

}  // namespace kernels
