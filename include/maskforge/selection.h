#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "maskforge/attention.h"

namespace maskforge {

// Chooses attention's blocks from the data. For each sequence and head, it scores each block's mean
// query against each block's mean key. A block row keeps its forced blocks, and then the highest
// scores; of equal ones, the earlier. Blocks that the masking hides are never kept.
//
// What is not described here is as in AttentionOptions.
struct SelectionOptions {
  DType dtype = DType::bf16;
  int heads = 1;
  std::optional<int> key_heads = {};
  int head_size = 128;
  bool causal = false;
  std::int64_t window = 0;
  bool align_last = false;

  // Those of the attention layer's masks: the most queries and keys, and a block of them.
  Shape shape = {4096, 4096};
  Shape block = {64, 64};

  std::vector<std::int64_t> batches = {};
  int threads = 0;
  std::string name = {};
  Objective objective = Objective::time;
};

// It needs a count or a share. With both, a row stops at whichever it reaches first.
struct SelectionRule {
  std::int64_t count = 0;  // blocks of a row. Forced ones count, and are kept even if they are more
  double share = 0;        // of the softmax over a row's scores, up to 1
  // Forces the blocks at the queries' own positions, and `local - 1` on either side.
  std::int64_t local = 1;
  std::int64_t first = 0;                       // forces so many of the first blocks
  std::optional<std::int64_t> text_start = {};  // tokens from here on see all, and are seen by all
};

struct SelectionOperands {
  AttentionTensor<const void*> q = {};
  AttentionTensor<const void*> k = {};
  AttentionBatch batch = {};  // padded, on either side
  std::optional<double> scale = {};
  SelectionRule rule = {};
  std::int32_t* counts = nullptr;   // {sequences, heads, block rows of `shape`}
  std::int32_t* indices = nullptr;  // the same and {pitch}: ascending, and then -1
  std::int64_t pitch = 0;           // at least BlockSelector::pitch(rule)
};

// Its launches are as those of an AttentionLayer, and equal inputs give equal lists.
class MASKFORGE_API BlockSelector {
 public:
  BlockSelector(BlockSelector&&) noexcept;
  BlockSelector& operator=(BlockSelector&&) noexcept;
  ~BlockSelector();

  std::vector<KernelInfo> kernels() const;
  [[nodiscard]] BlockSelector refresh() const;

  // The most blocks that a row can keep.
  std::int64_t pitch(const SelectionRule& rule) const;
  // Enough for this batch, and for any of fewer sequences, queries and keys.
  std::size_t workspace_bytes(const AttentionBatch& batch) const;
  Workspace make_workspace(const AttentionBatch& batch) const;

  // The result is for a layer with MaskSource::device and a mask for each head.
  BlockLists select(const SelectionOperands& operands, const Workspace& workspace,
                    Stream stream = nullptr) const;

 private:
  friend class Library;
  explicit BlockSelector(LayerCore core);
  std::unique_ptr<LayerCore> core_;
};

}  // namespace maskforge
