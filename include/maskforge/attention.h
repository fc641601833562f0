#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "maskforge/export.h"
#include "maskforge/layer.h"
#include "maskforge/mask.h"
#include "maskforge/types.h"

namespace maskforge {

enum class AttentionPass { forward, backward, decode };

// Where the kernels find the stored blocks.
enum class MaskSource {
  baked,
  live,    // in tables that other masks' can replace
  device,  // in each call's lists; the layer's masks give their shape and a typical density
};

// O = softmax(scale * Q K^T) V, over the keys that each query sees: those of its sequence that lie
// in the mask's stored blocks and its causal window. A mask's rows are queries and its columns
// keys, counted from the start of a sequence. A query that sees no key gives zeros, zero gradients
// and a log-sum-exp of minus infinity.
//
// What is not described here is as in LinearOptions.
struct AttentionOptions {
  DType dtype = DType::bf16;  // on a GPU, f16 or bf16
  int heads = 1;
  std::optional<int> key_heads = {};  // by default `heads`; neighbouring heads share one
  int head_size = 128;                // on a GPU, a multiple of 16 up to 256

  // Masking. With `causal` a query sees no later key. With a `window` it sees only the keys less
  // than that far from it, and the first `sinks`. For these, a sequence's first query stands at its
  // first key, or with `align_last` its last at its last. That does not move the mask's rows.
  bool causal = false;
  std::int64_t window = 0;
  std::int64_t sinks = 0;
  bool align_last = false;

  MaskSource source = MaskSource::baked;
  std::vector<AttentionPass> passes = {AttentionPass::forward};
  int queries = 1;    // the most that one sequence decodes at once, up to 16
  int page_size = 0;  // needed for decoding: tokens, a multiple of 16

  std::vector<std::int64_t> batches = {};  // counts of sequences; by default those tuned, else 1
  int sm_limit = 0;
  int threads = 0;
  std::string name = {};
  // Decoding may then be chained, and reads all but Q and the queries' own keys and values while
  // the kernels ahead of it still run. None of those may be writing the rest.
  bool chained = false;
  // The forward and backward passes take the batch's starts, and no packed sequences.
  bool starts = false;
  // Changes scores, hides single keys, or adds a sink to the softmax; see docs/attention-mods.md.
  // For example "score = add(score, mul(t0_f32(h), sub(k, q))); mask = lt(sub(q, k), n0_i32)".
  std::string mod = {};
  // With MaskSource::device: each call has second lists, of blocks that the mod's mask spares.
  bool full_lists = false;
  int value_size = 0;  // the head size of V, O and their gradients; by default `head_size`
  Objective objective = Objective::time;
};

// In elements. A row of one head is contiguous. On a GPU it starts at a multiple of 16
// bytes.
struct AttentionStrides {
  std::int64_t sequence = 0;  // or page; packed sequences have none
  std::int64_t head = 0;
  std::int64_t token = 0;
};

// By default contiguous: {sequences, heads, tokens, head_size}, or packed {tokens, heads,
// head_size}, or paged {pages, page_size, key_heads, head_size}.
template <class Pointer>
struct AttentionTensor {
  Pointer data = nullptr;
  std::optional<AttentionStrides> strides = {};
};

// Integers behind pointers are in the device's memory, and none of their values leads outside the
// operands. These are faults: a length that is negative or past `queries` or `keys`, offsets that
// descend or pass the tokens, a count past its list's pitch, a block that a row lists twice, and a
// page past the last. The CPU refuses them. A GPU's launch cannot, and writes NaN to the outputs
// that they concern.
struct AttentionBatch {
  std::int64_t sequences = 1;
  // Of a padded sequence, or the most of a packed one. They may be fewer than the mask has.
  std::int64_t queries = 0;
  std::int64_t keys = 0;
  // Padded: each sequence's length, or null if all are whole. Outputs in the padding are those of
  // a query without keys. Packed: each sequence's first token, and then the end. Tokens in no
  // sequence count as padding.
  const std::int32_t* query_lengths = nullptr;
  const std::int32_t* key_lengths = nullptr;
  bool packed = false;
  std::int64_t query_tokens = 0;  // of the packed tensors
  std::int64_t key_tokens = 0;
  // With AttentionOptions::starts: each padded sequence's first token, or null for 0. Masks and
  // masking count from there, and without a length it reaches the end. To pass the end is a fault.
  const std::int32_t* query_starts = nullptr;
  const std::int32_t* key_starts = nullptr;
};

// For MaskSource::device: the stored blocks of each block row, in any order and without repeats.
struct BlockLists {
  const std::int32_t* counts = nullptr;   // {sequences or 1, masks, block rows}
  const std::int32_t* indices = nullptr;  // {sequences or 1, masks, block rows, pitch}
  std::int64_t pitch = 0;
  bool per_sequence = false;
};

// The same blocks by column: the block rows of all columns, one list after another.
struct TransposedLists {
  const std::int32_t* starts = nullptr;   // {sequences or 1, masks, block columns}, then the end
  const std::int32_t* indices = nullptr;  // {entries}
  std::int64_t entries = 0;
};

// Its type and rank are in the mod's text. Strides are in elements, and not negative.
struct ModTensor {
  const void* data = nullptr;
  std::array<std::int64_t, 4> sizes = {};
  std::array<std::int64_t, 4> strides = {};
};

struct AttentionOperands {
  AttentionTensor<const void*> q = {};
  AttentionTensor<const void*> k = {};
  AttentionTensor<const void*> v = {};
  AttentionTensor<void*> o = {};
  // The log-sum-exp of each query's scores, in f32 (f64 for f64): {sequences, heads, queries}, or
  // packed {heads, query_tokens}. It may be null, but the backward pass needs it.
  void* lse = nullptr;
  AttentionBatch batch = {};
  std::optional<double> scale = {};  // positive; by default 1 / sqrt(head_size)
  BlockLists lists = {};
  bool chained = false;        // for decoding; see AttentionOptions
  BlockLists full_lists = {};  // with the sequences of `lists`, and none of their blocks
  std::vector<ModTensor> mod_tensors = {};  // the mod's t0, t1 and so on
  std::vector<double> mod_numbers = {};     // and its n0, n1 and so on
};

struct AttentionGradients {
  AttentionTensor<const void*> d_o = {};
  const void* d_lse = nullptr;  // null stands for zeros
  AttentionTensor<void*> dq = {};
  AttentionTensor<void*> dk = {};
  AttentionTensor<void*> dv = {};
  TransposedLists transposed_lists = {};  // for MaskSource::device
  TransposedLists transposed_full_lists = {};
  void* d_sinks = nullptr;  // of the mod's sink, unless null: {sequences, heads}, typed as `lse`
};

// Where the keys and values of decoding are. Those of a negative page are not seen.
struct PageTable {
  const std::int32_t* entries = nullptr;  // {sequences, pitch}
  std::int64_t pitch = 0;
  std::int64_t pages = 0;  // in K and in V
};

// Launches are like LinearLayer::run: they can be captured in a graph, and many may run at once,
// each with a workspace of its own. Equal inputs give equal bits. Outputs must not overlap any
// other operand. A graph of a live layer is valid as long as the layer lives, and follows its
// masks.
class MASKFORGE_API AttentionLayer {
 public:
  AttentionLayer(AttentionLayer&&) noexcept;
  AttentionLayer& operator=(AttentionLayer&&) noexcept;
  ~AttentionLayer();

  const std::vector<Mask>& masks() const;
  std::vector<KernelInfo> kernels(AttentionPass pass) const;  // none, unless requested

  // As LinearLayer::refresh. From then on, each of the two layers has its own masks.
  [[nodiscard]] AttentionLayer refresh() const;

  // For MaskSource::live: takes as many masks, of the same shape and block. It plans, and neither
  // compiles nor tunes. It waits for the device's work, and no other thread may use the layer
  // meanwhile.
  void set_masks(const std::vector<Mask>& masks);

  // Enough for this batch, and for any of fewer sequences and queries.
  std::size_t workspace_bytes(AttentionPass pass, const AttentionBatch& batch) const;
  Workspace make_workspace(const AttentionBatch& batch) const;  // for any requested pass

  void forward(const AttentionOperands& operands, const Workspace& workspace = {},
               Stream stream = nullptr) const;

  // `operands` are those of the forward pass, whose `o` and `lse` are now only read.
  void backward(const AttentionOperands& operands, const AttentionGradients& gradients,
                const Workspace& workspace = {}, Stream stream = nullptr) const;

  // The queries are the last tokens of their sequences, and K and V are pages that hold their keys
  // already. `batch.keys` is the most that any sequence may have, and sequences are padded. The
  // query at position p takes the mask's row p - (columns - rows), or its first row.
  void decode(const AttentionOperands& operands, const PageTable& table,
              const Workspace& workspace = {}, Stream stream = nullptr) const;

 private:
  friend class Library;
  friend struct Internal;
  explicit AttentionLayer(LayerCore core);
  std::unique_ptr<LayerCore> core_;
};

}  // namespace maskforge
