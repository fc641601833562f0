// What the families of the linear operation share.
#pragma once

#include "generator/kernel_builder.h"
#include "problem/linear.h"
#include "templates/config.cuh"

namespace maskforge {

// A linear problem in one weight layout, on one target.
struct LinearProblem {
  const Linear& operation;
  Layout layout;
  const Mask& mask;  // the layout's
  i64 batch;
  const Target& target;

  const LinearParameters& options() const { return operation.options(); }
  int element_bytes() const;
  int processors() const;  // that a persistent kernel may use
  bool suits_tensor_cores() const;
  // The most elements, up to 16 bytes, that can move at once if rows of this length are packed.
  int vector_size(i64 row_length) const;
  kernels::Epilogue epilogue() const;
};

class LinearFamily : public Family {
 public:
  std::vector<Candidate> candidates(const Problem& problem, const Target& target) const final;
  Plan plan(const Problem& problem, const Target& target, const Config& config,
            Binding binding) const final;

 private:
  // `base` names the family and the layout.
  virtual std::vector<Candidate> offer(const LinearProblem& problem, const Config& base) const = 0;
  virtual Plan build(const LinearProblem& problem, const Config& config, Binding binding) const = 0;
};

const Family& panel_family();
const Family& stream_family();
const Family& mma_family();
const Family& fma_family();
const Family& cublas_family();

// The fields `element` and `epilogue`, with which every linear kernel's config starts.
void start_config(KernelBuilder& kernel, std::string type, const LinearProblem& problem);

// kernels::LinearOperands.
void add_linear_operands(KernelBuilder& kernel, const LinearProblem& problem);

// Rows of X, and rows of Y, the bias and the residual, start at multiples of so many elements.
void require_alignment(KernelBuilder& kernel, const LinearProblem& problem, int x_vector,
                       int y_vector);

// `ctas` along x for every `tokens` of the batch, as kernels::token_tile() expects.
std::array<Quantity, 3> token_grid(i64 ctas, i64 tokens);

}  // namespace maskforge
