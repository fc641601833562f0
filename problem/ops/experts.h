// The operations of experts, and their test cases.
#pragma once

#include "maskforge/live_linear.h"
#include "problem/ops/weight_gradient.h"

namespace maskforge {

// `options` are the layer's; each pass keeps those that concern it. Only the forward pass may be
// gated or have an activation.
std::shared_ptr<const Operation> experts_operation(Pass pass, const std::vector<Mask>& parts,
                                                   LinearParameters options);

// The ends that test_case() has: each token takes an expert at random.
std::vector<i32> test_ends(int experts, i64 batch);

// Whether they never fall, and lie within the batch.
bool are_valid_ends(std::span<const i32> ends, i64 batch);

// The tokens of each expert: none, unless the ends are valid.
std::vector<Range> runs_of(std::span<const i32> ends, i64 batch);

// Test cases for any ends, even ones that fall or pass the batch. Unless the values are large,
// those of experts without tokens are NaN.
TestCase experts_test_case(const Linear& operation, i64 batch, std::span<const i32> ends);
// If it accumulates, its last input is what dW holds before.
TestCase experts_test_case(const WeightGradient& operation, i64 batch, std::span<const i32> ends,
                           bool accumulates = false);

}  // namespace maskforge
