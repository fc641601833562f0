// What the families of the linear operation share.
#pragma once

#include "generator/cuda/kernel_builder.h"
#include "generator/search_space.h"
#include "problem/ops/linear.h"
#include "templates/common/config.cuh"

namespace maskforge {

// A linear problem in one weight layout and value format, on one target.
struct LinearProblem {
  const Linear& operation;
  Layout layout;
  ValueFormat value_format;
  const Mask& mask;                // the layout's
  std::span<const i32> row_order;  // StoredMask's
  i64 batch;                       // tokens
  const Target& target;
  double memory_us;  // to move every operand to or from device memory once
  kernels::LinearConfig kernel{};

  LinearProblem(const Linear& linear, Layout stored, i64 point, const Target& device);

  const LinearParameters& options() const { return operation.options(); }
  const std::optional<ConvWindow>& window() const { return operation.window(); }
  bool is_live() const { return operation.is_live(); }
  // The most blocks that the values hold. A live plan may depend on this, but not on the mask.
  i64 capacity() const { return is_live() ? operation.in_place().capacity : mask.blocks(); }
  // If so, block i of `mask` is block slots()[i] of the values.
  bool has_slots() const { return operation.has_slots(); }
  std::span<const i32> slots() const { return operation.slots(); }
  // If so, the values hold each block's transpose, and there are slots.
  bool is_transposed() const { return operation.in_place().transposed; }
  Shape shape() const { return operation.shape(); }  // of one part
  int sides() const { return options().gated ? 2 : 1; }
  int runs() const { return std::max(1, options().experts); }  // of the batch
  i64 part_block_rows() const { return mask.grid().rows / options().parts(); }
  // If all runs are equally long: the tokens of each, and its tiles of so many tokens. With more
  // experts than tokens, that is less than one tile.
  i64 run_tokens() const { return ceil_div(batch, runs()); }
  double run_tiles(i64 tokens) const;
  // The largest tile of tokens that is worth trying, since some runs are far longer than others.
  i64 max_tokens() const { return std::min(batch, 8 * run_tokens()); }
  bool is_quantized() const { return is_fp8() || is_integer(); }
  bool is_fp8() const { return value_format == ValueFormat::fp8; }
  bool is_integer() const { return value_format == ValueFormat::integer; }
  int element_bytes() const;
  int x_bytes() const { return is_fp8() ? 1 : element_bytes(); }  // of an element of X
  int processors() const;              // that a persistent kernel may use
  bool has_tensor_cores() const;       // for its type
  bool has_blocks_of(i64 side) const;  // or of multiples of that
  bool has_whole_heads() const;        // that kernels::HeadShare can move in aligned runs
  // The most elements, up to 16 bytes, that can move at once if rows of this length are packed.
  int vector_size(i64 row_length) const;
};

// What of a norm and of RoPE is done by kernels of their own, ahead of the product and behind it.
struct Companions {
  bool norm = false;
  bool rope = false;
  bool scales = false;  // of a deferred norm
  bool next_norm = false;
};

class LinearFamily : public Family {
 public:
  Candidates candidates(const Problem& problem, const Target& target) const final;
  Plan plan(const Problem& problem, const Target& target, const Config& config,
            Binding binding) const final;

 protected:
  // What a family's kernels need and take. It is asked to offer configs for no other problem.
  struct Traits {
    std::vector<Feature> needs = {};
    std::vector<ValueFormat> formats = {ValueFormat::plain};
    bool row_order = false;  // its kernels place their outputs by kernels::output_of()
    bool live = false;
    bool transposed = false;
    bool gated = false;
    bool experts = false;
    bool window = false;
    bool fp8_output = false;       // if not, a second kernel quantizes Y from the workspace
    bool next_norm = false;        // its epilogue leaves the statistics, in whole groups
    bool sums_statistics = false;  // at small batches
  };

 private:
  // If so, it is also asked for configs with `problem.kernel.rope`, which have the knob `rope`.
  virtual bool can_rotate(const LinearProblem& /*problem*/) const { return false; }
  // By default, all that the kernel's config lacks.
  virtual Companions companions(const LinearProblem& problem) const;
  virtual Plan with_companions(Plan product, const LinearProblem& problem) const;
  virtual Traits traits() const { return {}; }
  LinearProblem problem_of(const Linear& linear, Layout layout, i64 batch,
                           const Target& target) const;
  bool takes(const Linear& linear, const Target& target) const;
  // Adds to `found`. `space` has the family and the layout, and no knob yet.
  virtual void offer(const LinearProblem& problem, SearchSpace space, Candidates& found) const = 0;
  virtual Plan build(const LinearProblem& problem, const Config& config, Binding binding) const = 0;
};

// Names the config's type, and sets the fields of its base.
void start_config(KernelBuilder& kernel, std::string type, const kernels::LinearConfig& c);

// kernels::LinearOperands. For FP8 output, `y` is the growing workspace, packed.
void add_linear_operands(KernelBuilder& kernel, const LinearProblem& problem);

// A word for each stored block.
std::vector<u32> block_table(const LinearProblem& problem, std::span<const i32> words);

// The table `slots`, if there are any.
void add_slots(KernelBuilder& kernel, const LinearProblem& problem);

// Rows of X, and rows of Y, the bias and the residual, start at multiples of so many elements.
// Those of RoPE and deferred norms in the kernel start at multiples of kernels::kRun.
void require_alignment(KernelBuilder& kernel, const LinearProblem& problem, int x_vector,
                       int y_vector);

// `ctas` along x for every `tokens` of the batch, as kernels::token_tile() expects.
// Each of the batch's `runs` has tiles of its own.
std::array<Quantity, 3> token_grid(i64 ctas, i64 tokens, i64 runs = 1);

}  // namespace maskforge
