// One side of an attention operation: the queries or the keys, as a kernel that owns them sees it.
#pragma once

#include "generator/cuda/attention/mask_parts.h"
#include "generator/cuda/kernel_builder.h"
#include "problem/ops/attention.h"
#include "templates/attention/attention_config.cuh"

namespace maskforge {

class AttentionSide {
 public:
  AttentionSide(const Attention& operation, kernels::Role role);

  const Attention& operation() const { return operation_; }

  // Lists in the call cannot be joined, so there a tile must lie within a row of blocks.
  bool takes_tile(int tile) const;
  // With the largest chunks that the blocks allow, and two stages.
  kernels::AttentionConfig config(int tile, int step) const;

  struct Lists {
    std::vector<u32> starts{0};
    std::vector<u32> words;
  };
  Lists lists(const kernels::AttentionConfig& c) const;

  // The tokens that each job streams, at the mask's own lengths.
  std::vector<i64> job_tokens(const kernels::AttentionConfig& c, const Lists& lists) const;

  // The members of kernels::AttentionLists between the order and the splits. A kernel that only
  // counts blocks needs no words.
  void add_lists(KernelBuilder& kernel, const kernels::AttentionConfig& c, Lists lists,
                 bool with_words = true) const;

 private:
  const Attention& operation_;
  kernels::Role role_;
  std::vector<Mask> masks_;  // with the own tokens as rows
  MaskParts mask_parts_;
};

}  // namespace maskforge
