#pragma once

#include <filesystem>
#include <memory>
#include <string>
#include <vector>

#include "maskforge/export.h"
#include "maskforge/linear.h"
#include "maskforge/live_linear.h"
#include "maskforge/mask.h"

namespace maskforge {

// What a request does when the database has no winner for it.
enum class MissPolicy {
  heuristic,  // compile the best guess, and record the miss
  tune,       // tune now, in a `maskforge` child process
  fail,       // throw MissError; never compile
};

struct LibraryOptions {
  // If empty: $MASKFORGE_DB, else maskforge/kernels.db in the XDG cache folder.
  std::filesystem::path database = {};
  std::vector<std::filesystem::path> read_only_databases = {};  // searched after it, in order
  // "cpu", "cuda:N", or "cuda" for the device of the calling thread's CUDA context, else the first
  // one. If empty: "cuda" where there is a GPU, else "cpu".
  std::string device = {};
  MissPolicy on_miss = MissPolicy::heuristic;
  // A JSON Lines file to which misses are also appended, for `maskforge tune`. If empty:
  // $MASKFORGE_MISS_FILE, else none.
  std::filesystem::path miss_file = {};
};

class Engine;
class AttentionLayer;
struct AttentionOptions;
class BlockSelector;
struct SelectionOptions;
class ConvLayer;
struct ConvOptions;
class Experts;
struct ExpertsOptions;
class TokenAttentionLayer;
struct TokenAttentionOptions;

// Serves layers for the CPU, or for one GPU and CUDA context. It is thread-safe. A kernel is
// unloaded with the last layer that has it.
class MASKFORGE_API Library {
 public:
  explicit Library(const LibraryOptions& options = {});

  // "cpu" or "cuda:N": where the operands of this library's layers must be.
  std::string device() const;

  // Does all the slow work: lookup, compiling if needed, and loading.
  LinearLayer linear(const Mask& mask, const LinearOptions& options = {}) const;
  // The same for training. Its winners serve all masks of one shape and block, and like density.
  LiveLinear live_linear(const Mask& mask, const LiveLinearOptions& options = {}) const;
  // Y = activation(X G^T + bG) * (X U^T + bU) in one kernel. The masks have one shape and block.
  LinearLayer gated_linear(const Mask& gate, const Mask& up, const LinearOptions& options) const;
  // A convolution in one or two dimensions, for inference or for training.
  ConvLayer conv(const Mask& mask, const ConvOptions& options) const;
  // A mask for each expert, or two if they are gated.
  Experts experts(const std::vector<Mask>& masks, const ExpertsOptions& options) const;
  // The same for inference with quantized weights, which it packs. A run takes `ends`.
  LinearLayer quantized_experts(const std::vector<Mask>& masks, const LinearOptions& options,
                                bool gated = false) const;
  // One mask for all heads, or one for each key head, or one for each head.
  AttentionLayer attention(const std::vector<Mask>& masks, const AttentionOptions& options) const;
  // Attention with blocks for each token and key head, which each call lists.
  TokenAttentionLayer token_attention(const TokenAttentionOptions& options) const;
  // Chooses attention's blocks from each call's queries and keys.
  BlockSelector block_selector(const SelectionOptions& options) const;

 private:
  friend struct Internal;
  explicit Library(std::shared_ptr<Engine> engine);
  std::shared_ptr<Engine> engine_;
};

MASKFORGE_API const char* version();

}  // namespace maskforge
