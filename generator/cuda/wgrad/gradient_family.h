// What the GPU families of the weight gradient share. Their plans are always live.
#pragma once

#include "generator/cuda/kernel_builder.h"
#include "generator/search_space.h"
#include "problem/ops/weight_gradient.h"
#include "templates/wgrad/outer_config.cuh"

namespace maskforge {

struct GradientProblem {
  const WeightGradient& operation;
  const Mask& mask;
  i64 batch;  // tokens
  const Target& target;
  double bytes;  // that it must move

  const LinearParameters& options() const { return operation.options(); }
  int processors() const { return usable_processors(target, options().sm_limit); }
  int experts() const { return options().experts; }
  // Of one part of W, if all have as many.
  i64 run_tokens() const { return ceil_div(batch, options().parts()); }
  i64 values() const;  // of dW, the spare slots included
  // 16-bit operands, and blocks that are made of such squares.
  bool has_tiles_of(int side) const;
  // The most elements, up to 16 bytes, that can move at once if X and dY are packed.
  int vector_size() const;
  kernels::GradientShape shape(const Config& config) const;
};

// `problem` must be a weight gradient.
GradientProblem gradient_problem(const Problem& problem, const Target& target);

class GradientFamily : public Family {
 public:
  Candidates candidates(const Problem& problem, const Target& target) const final;
  Plan plan(const Problem& problem, const Target& target, const Config& config,
            Binding binding) const final;

 private:
  virtual bool takes_experts() const { return false; }
  // Adds to `found`. `space` has the knob `splits`.
  virtual void offer(const GradientProblem& problem, SearchSpace space,
                     Candidates& found) const = 0;
  virtual Plan build(const GradientProblem& problem, const Config& config) const = 0;
};

// Of the kernel that adds the splits' shares, if there is one.
double sum_us(const GradientProblem& problem, int splits);

// The fields `element` and `gradient`, and kernels::GradientOperands.
void start_gradient(KernelBuilder& kernel, std::string type, const GradientProblem& problem,
                    const kernels::GradientShape& shape, i64 jobs = 0);

// The table `blocks`, and with experts `block_experts`; see kernels::OuterFmaConfig.
void add_blocks(KernelBuilder& kernel, const GradientProblem& problem);

}  // namespace maskforge
