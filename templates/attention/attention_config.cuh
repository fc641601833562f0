// The config of the attention kernels, and the format of their tables.
//
// Each kernel owns a tile of tokens on one side of the mask, and streams the tokens of the other
// side that the tile's list names. It gathers them in chunks, a few of which make a step.
#pragma once

#include "templates/common/config.cuh"

namespace kernels {

enum class Role {
  output,          // owns Q, and streams K and V
  query_gradient,  // owns Q and dO, streams K and V, and leaves each query's terms in the workspace
  key_gradient,    // owns K and V, and streams Q, dO and the terms
};

constexpr int kStripRows = 16;  // the own tokens of a warp
constexpr int kMaxChunks = 8;
constexpr int kTermBytes = 8;  // of one query
constexpr int kTermSlack = 128;
constexpr int kSinkThreads = 1024;
constexpr int kModTensors = 8;
constexpr int kModWords = 24;
constexpr int kModTerms = 4;  // of a mask; see mods.cuh

// The length of a sequence that the call does not allow. It has no work, and its outputs are NaN.
constexpr int kInvalid = -1;

// A sequence's queries, or its keys.
struct Extent {
  int first;     // token, within the tensors' slot
  int length;    // of what counts
  int capacity;  // of what is written

  // Where a token is written. The padding ahead of a start counts as the last.
  constexpr int place(int token, bool has_starts) const {
    return first + token - (has_starts && first + token >= capacity ? capacity : 0);
  }
};

// The queries, or the keys, of all sequences, as the caller gave them.
struct Lengths {
  const int* values;  // lengths or null, or if `packed`, offsets
  bool packed;
  int sequences;
  int longest;
  int tokens;
  const int* starts = nullptr;  // of padded sequences

  constexpr int offset(int index) const { return const_max(0, const_min(values[index], tokens)); }

  // An offset that descends makes the sequences on both sides of it overlap.
  constexpr Extent of(int index) const {
    if (starts != nullptr) {
      const int first = starts[index];
      if (u32(first) > u32(longest)) return {0, kInvalid, longest};
      const int length = values == nullptr ? longest - first : values[index];
      return {first, u32(length) <= u32(longest - first) ? length : kInvalid, longest};
    }
    if (values == nullptr) return {0, longest, longest};
    const int own = values[index];
    if (!packed) return {0, u32(own) <= u32(longest) ? own : kInvalid, longest};
    const int end = values[index + 1];
    const int before = values[const_max(index - 1, 0)];
    const int after = values[const_min(index + 2, sequences)];
    const int capacity = const_min(const_max(0, offset(index + 1) - offset(index)), longest);
    const bool is_valid =
        before <= own && end <= after && own == offset(index) && end == own + capacity;
    return {offset(index), is_valid ? capacity : kInvalid, capacity};
  }
};

struct Sequence {
  int index;
  int slot;  // along the tensors' first dimension
  Extent queries;
  Extent keys;

  constexpr bool is_invalid() const { return queries.length < 0; }
  constexpr void invalidate() { queries.length = keys.length = kInvalid; }
};

// Causal, window and length masking within one sequence. Ranges of tokens include both their ends.
struct Masking {
  bool owns_keys;
  bool causal;
  int window;
  int sinks;
  int length;  // of the streamed side
  int shift;   // from a query's number to its position

  // Whether some of the own tokens see some of the streamed ones.
  constexpr bool any(int own, int own_end, int streamed, int streamed_end) const {
    const Box box = box_of(own, own_end, streamed, streamed_end);
    return streamed < length && (!causal || box.min_ahead <= 0) &&
           (window == 0 || (box.min_ahead < window && box.max_ahead > -window) ||
            (sinks > 0 && box.first_key < sinks));
  }

  // Only if all see all.
  constexpr bool all(int own, int own_end, int streamed, int streamed_end) const {
    const Box box = box_of(own, own_end, streamed, streamed_end);
    return streamed_end < length && (!causal || box.max_ahead <= 0) &&
           (window == 0 || (box.max_ahead < window && box.min_ahead > -window) ||
            (sinks > 0 && box.last_key < sinks));
  }

  // The keys from `sinks` up to this one lie behind the window of every query.
  constexpr int first_in_window() const { return shift - window + 1; }

 private:
  struct Box {
    int first_key;
    int last_key;
    int min_ahead;  // how far a key is ahead of a query
    int max_ahead;
  };

  constexpr Box box_of(int own, int own_end, int other, int other_end) const {
    return owns_keys ? Box{own, own_end, own - shift - other_end, own_end - shift - other}
                     : Box{other, other_end, other - shift - own_end, other_end - shift - own};
  }
};

struct AttentionConfig {
  Element element;
  Role role;
  int head_size;
  int value_size = 0;  // if it is another
  int heads;
  int key_heads;
  int heads_per_mask;
  bool causal;
  int window;
  int sinks;
  bool align_first;
  bool lists_in_call;
  int own_tokens;  // of the mask
  int list_span;   // own tokens that share a list
  int streamed_block;
  int streamed_blocks;
  int tile;
  int chunk;
  int step;
  int stages;
  int splits = 1;  // the parts of a job that is split; see partials.cuh
  bool starts = false;

  // Of the mod; see mods.cuh.
  bool mods_score = false;
  bool mods_slope = false;  // the score's derivative is not 1
  bool mods_mask = false;
  int mask_terms = 0;
  bool mask_in_bits = false;
  bool mods_sink = false;
  bool full_lists = false;  // the call has second lists, of blocks that the mask spares

  // Of attention_wgmma.
  bool persistent = false;
  // Two warpgroups share a tile of 64, take its steps in turn, and add up at the end (sliced-K).
  bool sliced = false;
  bool own_in_registers = false;
  int ring = 0;   // buffers for dS, in the backward pass of five products; see score_ring.cuh
  int slots = 0;  // of each

  // Of attention_decode.
  int queries = 0;
  int page_size = 0;
  int first_position = 0;  // of the query that the mask's first row stands for
  int slices = 1;          // warps of a CTA, each with a pipeline of its own
  bool tma = false;        // brings the keys, in place of cp.async
  bool clustered = false;  // the splits are a cluster, which joins them itself
  bool early = false;      // it waits for the kernel ahead only to read Q and the queries' own keys

  constexpr AttentionConfig with_role(Role other) const {
    AttentionConfig changed = *this;
    changed.role = other;
    return changed;
  }

  constexpr bool owns_keys() const { return role == Role::key_gradient; }
  constexpr bool decodes() const { return page_size > 0; }
  constexpr bool mods_keys() const { return mods_score || mods_mask; }
  constexpr int list_kinds() const { return full_lists ? 2 : 1; }
  // The backward pass finds the NaNs of a faulty list in the log-sum-exp.
  constexpr bool checks_lists() const { return lists_in_call && role == Role::output; }
  // A bias mostly favours the latest keys. If those come first, the softmax's top score stays.
  constexpr bool walks_backwards() const {
    return mods_score && role == Role::output && !decodes();
  }
  // A step's record has a word for each chunk. If a mod needs their heads, those follow.
  constexpr bool notes_heads() const { return owns_keys() && mods_keys(); }
  constexpr int record_words() const { return kMaxChunks * (notes_heads() ? 2 : 1); }
  constexpr int group() const { return heads / key_heads; }
  constexpr int own_heads() const { return owns_keys() ? key_heads : heads; }
  constexpr int own_matrices() const { return role == Role::output ? 1 : 2; }
  constexpr int outputs() const { return owns_keys() ? 2 : 1; }

  // The columns of the first matrices, Q and K, or of the second, V and dO; and those of an output.
  constexpr int size_of(int matrix) const {
    return matrix == 1 && value_size > 0 ? value_size : head_size;
  }
  constexpr int output_size(int output) const { return size_of(role == Role::output ? 1 : output); }
  // Accumulators have zeros up to a multiple of 32, and all rows in shared memory up to one of 64.
  constexpr int padded_size(int output) const { return (output_size(output) + 31) / 32 * 32; }
  constexpr int width() const { return (const_max(size_of(0), size_of(1)) + 63) / 64 * 64; }
  constexpr bool is_ragged() const { return size_of(0) != width() || size_of(1) != width(); }
  constexpr int accumulators() const {
    return (padded_size(0) + (owns_keys() ? padded_size(1) : 0)) / 2;
  }
  // In attention_mma, if dK and dV do not fit the registers together.
  constexpr bool walks_twice() const { return accumulators() > 128; }

  constexpr int lists() const { return (own_tokens + list_span - 1) / list_span; }
  constexpr int tiles() const { return (own_tokens + tile - 1) / tile; }
  constexpr int chunks() const { return step / chunk; }
  constexpr int warps() const { return tile / kStripRows; }

  constexpr int warpgroups() const { return sliced ? 2 : tile / 64; }

  constexpr bool stores_scores() const { return ring > 0 && owns_keys(); }
  // The keys that a warpgroup takes in a step of dQ = dS K.
  constexpr int score_depth() const { return const_min(step, step * width() / tile); }

  constexpr Masking masking(int query_count, int key_count) const {
    return {owns_keys(),
            causal,
            window,
            sinks,
            owns_keys() ? query_count : key_count,
            align_first ? 0 : key_count - query_count};
  }

  // A weight of zero does not hide a NaN, so keys that no query sees must arrive as zeros. Those
  // past the last query's reach are cut off here. Those behind the window are cleared once loaded,
  // in the one matrix that the weights multiply.
  constexpr Sequence sequence(int index, const Lengths& of_queries, const Lengths& of_keys) const {
    Sequence s{index, of_queries.packed ? 0 : index, of_queries.of(index), of_keys.of(index)};
    if (s.queries.length < 0 || s.keys.length < 0) s.invalidate();
    if (align_first && (causal || window > 0)) {
      const int reach = causal ? s.queries.length : const_max(sinks, s.queries.length + window - 1);
      s.keys.length = const_min(s.keys.length, reach);
    }
    return s;
  }
  constexpr bool clears_behind_window() const { return window > 0 && !align_first && !owns_keys(); }
  constexpr int weighted_matrix() const { return role == Role::output ? 1 : 0; }

  constexpr int tile_bytes() const { return tile * width() * 2; }
  constexpr int step_bytes() const { return step * width() * 2; }
  constexpr int terms_bytes() const { return owns_keys() ? step * kTermBytes : 0; }

  // In decoding, a warp's rows are the queries of all heads that share both keys and a mask.
  constexpr int packed_heads() const { return const_min(group(), heads_per_mask); }
  constexpr int row_tiles() const {
    return (queries * packed_heads() + kStripRows - 1) / kStripRows;
  }
  constexpr int joined_size() const { return width() == 192 ? 256 : width(); }  // a power of two
  constexpr int partial_floats() const { return joined_size() + 4; }
  constexpr int decode_rows() const { return const_min(kStripRows, queries * packed_heads()); }
  // A cluster's CTAs own the rows in turn, and each receives all partials of its own.
  constexpr int inbox_bytes() const {
    return clustered ? (decode_rows() + splits - 1) / splits * splits * partial_floats() * 4 + 16
                     : 0;
  }
  constexpr int join_warps() const { return const_min(32, (splits + 3) / 4); }
};

// Shared memory: the own matrices, the steps of both streamed ones, the terms, and then records,
// barriers and a bitmap for checking lists.
struct AttentionLayout {
  AttentionConfig c;
  bool holds_own;
  int bitmap_words = 0;

  constexpr int streamed(int stage, int matrix) const {
    return (holds_own ? c.own_matrices() * c.tile_bytes() : 0) +
           (2 * stage + matrix) * c.step_bytes();
  }
  constexpr int terms(int stage) const { return streamed(c.stages, 0) + stage * c.terms_bytes(); }
  constexpr int records() const { return terms(c.stages); }
  constexpr int barriers() const { return records() + 256 + 64 * c.stages; }
  constexpr int bitmap() const { return barriers() + 16 * (1 + 2 * c.stages); }
  constexpr int bytes() const { return bitmap() + 4 * bitmap_words; }
};

// The score ring, which lies behind the terms in the workspace: the counters of all its buffers,
// their directories, and their slots. `c` is the config of the keys' kernel.
struct ScoreRingLayout {
  static constexpr int kAlignment = 256;
  static constexpr int kCountersPitch = 128;
  static constexpr int kSwitch = 2;  // the job counter that says whether this call uses the ring

  AttentionConfig c;

  constexpr i64 query_tiles() const { return i64{c.streamed_blocks} * c.streamed_block / c.tile; }
  constexpr i64 cells() const { return c.group() * query_tiles() * c.tiles(); }
  constexpr i64 cells_of_block() const {
    return c.list_span / c.tile * (c.streamed_block / c.tile);
  }
  constexpr i64 slot_bytes() const { return i64{c.tile} * c.tile * 2; }

  constexpr i64 directories() const { return i64{c.ring} * kCountersPitch; }
  constexpr i64 slots() const { return aligned(directories() + c.ring * cells() * 4); }
  constexpr i64 bytes() const { return slots() + i64{c.ring} * c.slots * slot_bytes(); }

  static constexpr i64 aligned(i64 bytes) { return (bytes + kAlignment - 1) & -kAlignment; }
};

// Whether a call's sequences suit the ring. `c` is the config of the keys' kernel.
struct ScoreRingRule {
  AttentionConfig c;

  // Keys behind every window may be NaN, and the products for dQ do not clear them.
  constexpr bool takes(const Sequence& s) const {
    return c.window == 0 || c.align_first ||
           c.masking(s.queries.length, s.keys.length).first_in_window() <= c.sinks;
  }
  // Short sequences have few jobs each, and the ring would let too few of those run at once.
  constexpr bool takes(i64 sequences, i64 all_keys) const {
    return sequences * c.key_heads <= c.ring || 2 * all_keys > sequences * c.own_tokens;
  }
};

constexpr AttentionLayout wgmma_layout(const AttentionConfig& c) {
  return {c, true, c.checks_lists() ? c.tile * c.warpgroups() : 0};
}
constexpr AttentionLayout mma_layout(const AttentionConfig& c) {
  return {c, c.role != Role::output};
}
constexpr int slice_bytes(const AttentionConfig& c) {
  return (mma_layout(c).bytes() + 1023) / 1024 * 1024;
}

// The table `words` holds the lists, mask after mask, and `starts` says where each begins and the
// last ends. A word is the number of a streamed block. If the list serves several rows of blocks,
// bit kHiddenShift + i says that the tile's i-th strip does not store it.
//
// The table `order` has each head * tiles() + tile once, in the order in which they should start.
// Those that are split come first.
constexpr int kHiddenShift = 24;
constexpr u32 kHiddenBits = 0xffU << kHiddenShift;

}  // namespace kernels
