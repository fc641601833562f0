// A linear layer's norm and RoPE on a GPU; see templates/linear/fused/.
#pragma once

#include "generator/linear_family.h"
#include "templates/linear/fused/norm_config.cuh"

namespace maskforge {

kernels::NormConfig norm_config(const LinearProblem& problem, int team);
kernels::RopeConfig rope_config(const LinearProblem& problem);

// kernels::NormOperands, and the member `rope`.
void add_norm_operands(KernelBuilder& kernel, const LinearProblem& problem);
void add_rope_operands(KernelBuilder& kernel, const LinearProblem& problem);

// The members `deferred` and `next_norm`.
void add_deferred_operands(KernelBuilder& kernel, const LinearProblem& problem);
void add_next_norm_operands(KernelBuilder& kernel, const LinearProblem& problem);
// Of a deferred norm's scales in the workspace, with a line of factors and one of shifts.
TensorMapArgument scales_map(const LinearProblem& problem, int tokens);

double companions_us(const LinearProblem& problem, Companions companions);
Plan with_gpu_companions(Plan product, const LinearProblem& problem, Companions companions);

}  // namespace maskforge
