// A selection is three kernels: the means of all blocks, their scores, and each row's choice.
#pragma once

#include "templates/common/config.cuh"

namespace kernels {

constexpr int kSelectionWarps = 4;  // of a CTA that pools or picks, with a block or a list each
constexpr int kScoreTile = 64;
constexpr int kScoreThreads = 256;
constexpr float kLargestScore = 1e30F;

// The tokens of a sequence. They stay within its padding, whatever the caller's numbers.
struct Span {
  int start;
  int length;

  constexpr Span(const int* starts, const int* lengths, int sequence, int tokens)
      : start(starts == nullptr ? 0 : const_max(0, const_min(starts[sequence], tokens))),
        length(lengths == nullptr ? tokens - start
                                  : const_max(0, const_min(lengths[sequence], tokens - start))) {}
};

struct Forcing {
  int local;
  int first;
  int text_start;
};

// The block columns that a row sees, and those of them that it must keep.
struct RowColumns {
  int begin = 0;
  int end = 0;
  int first_end = 0;
  int local_begin = 0;
  int local_end = 0;
  int text_begin = 0;

  constexpr bool forces(int col) const {
    return col < first_end || (col >= local_begin && col < local_end) || col >= text_begin;
  }
};

struct SelectionConfig {
  Element element;
  int heads;
  int key_heads;
  int head_size;
  int block_rows;
  int block_cols;
  bool causal;
  int window;
  bool align_first;

  constexpr int group() const { return heads / key_heads; }
  // The lanes that share a token, each with a run of it.
  constexpr int team() const {
    int lanes = 1;
    while (lanes * kRun < head_size) lanes *= 2;
    return lanes;
  }

  constexpr int column_of(int position) const {
    return position >= 0 ? position / block_cols : (position + 1) / block_cols - 1;
  }

  constexpr RowColumns columns(i64 row, int queries, int keys, const Forcing& forcing) const {
    if (row * block_rows >= queries) return {};
    const int top = static_cast<int>(row) * block_rows;
    const int shift = align_first ? 0 : keys - queries;
    const int earliest = top + shift;
    const int last = const_min(top + block_rows, queries) - 1 + shift;
    const int key_begin = window > 0 ? const_max(0, earliest - window + 1) : 0;
    const int key_end = causal || window > 0 ? const_min(keys, last + (causal ? 1 : window)) : keys;
    if (key_begin >= key_end) return {};
    const int end = column_of(key_end - 1) + 1;
    return {.begin = column_of(key_begin),
            .end = end,
            .first_end = forcing.first,
            .local_begin = column_of(earliest) - forcing.local + 1,
            .local_end = forcing.local > 0 ? column_of(last) + forcing.local : 0,
            .text_begin = last >= forcing.text_start  ? 0
                          : forcing.text_start < keys ? column_of(forcing.text_start)
                                                      : end};
  }
};

}  // namespace kernels
