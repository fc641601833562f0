// The config and the table `items` of the split-K kernels, whose CTAs each take one work item.
#pragma once

#include "templates/common/config.cuh"

namespace kernels {

struct SplitKConfig : LinearConfig {
  int tile_rows;  // of a CTA, at most
  int tokens;     // of a CTA
  int cluster;
  int group_m;   // neighbouring CTAs that take the same work item, each for a tile of tokens
  int x_vector;  // elements that the alignment of X lets move at once
  int y_vector;  // the same for Y, the bias and the residual
};

// A run of a row's work, counted in the kernel's own units. A long row is split into several parts,
// which are neighbours in one cluster. An empty item stands for any number of outputs that
// have no stored blocks, or for none, where it only fills a cluster up.
//
// With RoPE, a cluster takes one head, and all its items are that head's parts, even empty ones.
// They go through the head's tile rows, as often as a row is split.
struct alignas(16) WorkItem {
  u32 first;
  u32 count;
  u32 first_output;
  u32 word;

  static constexpr u32 word_of(u32 outputs, u32 part, u32 parts) {
    return outputs << 8 | part << 4 | parts;
  }
  constexpr int outputs() const { return static_cast<int>(word >> 8); }
  constexpr int part() const { return static_cast<int>(word >> 4 & 15); }
  constexpr int parts() const { return static_cast<int>(word & 15); }
};

// The shared memory in which a work item's accumulators meet: those of each of the CTA's slices,
// then those that the row's other parts send, then a barrier, and any scales of the tokens.
struct Staging {
  int tile_rows;
  int tokens;
  int slices;
  int cluster;
  bool transposed = false;  // the tensor cores' rows are outputs, and their columns tokens
  bool by_heads = false;    // each of the cluster's CTAs sends, to itself too
  bool has_scales = false;

  // The floats from one token to the next, padded against bank conflicts.
  constexpr int stride() const { return transposed ? tile_rows + 4 : tile_rows | 8; }
  constexpr int inbox_offset() const { return slices * tokens * stride() * 4; }
  constexpr int barrier_offset() const {
    int lines = by_heads ? (tokens + cluster - 1) / cluster * cluster : 0;
    for (int parts = 2; parts <= cluster; ++parts) {
      lines = const_max(lines, (parts - 1) * ((tokens + parts - 1) / parts));
    }
    return inbox_offset() + lines * stride() * 4;
  }
  constexpr int scales_offset() const { return barrier_offset() + (cluster > 1 ? 16 : 0); }
  constexpr int bytes() const { return scales_offset() + (has_scales ? 8 * tokens : 0); }
};

// The table `heads` repeats the beginning of each work item's list at a place that is known without
// the work item, so that the two are read at once. `slot_heads` does the same for its blocks'
// slots.
constexpr int kHeadWords = kWarpSize;

}  // namespace kernels
