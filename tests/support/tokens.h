// Seeded problems of token attention, and the check of a program on any device.
#pragma once

#include "problem/ops/tokens/token_attention.h"
#include "support/problems.h"

namespace maskforge::test {

// With any group, and ragged ends. `work` bounds the products of one sequence, roughly.
inline Draw draw_tokens(AttentionPass pass, double work) {
  return [=](Random& random) {
    for (;;) {
      TokenParameters options;
      options.dtype = pick(random, {DType::bf16, DType::f16});
      options.key_heads = pick(random, {1, 2, 3});
      options.heads = options.key_heads * pick(random, {1, 3, 8, 16, 16, 32});
      options.head_size = pick(random, {16, 64, 96, 128, 128, 192, 256});
      options.value_size = pick(random, {0, 0, 0, 32, 128});
      options.list_length = pick(random, {1, 3, 8, 37});
      options.causal = random.below(4) > 0;
      options.align_first = random.below(2) > 0;
      options.queries = pick(random, {1, 1, 3, 16});
      options.page_size = pick(random, {0, 0, 16, 96, 256});
      const Shape lengths{pick(random, {5, 70, 300, 1100}), pick(random, {20, 131, 700, 9000})};
      const auto operation = std::make_shared<TokenAttention>(
          pass, token_mask(lengths, pick(random, {16, 32, 48, 64, 64, 128, 512})), options);
      if (operation->flop(1) <= work) return Problem{operation, pick(random, {1, 2})};
    }
  };
}

inline std::string token_error(const Device& device, const Problem& problem,
                               const Program& program) {
  return placed_error(device, problem.operation->test_case(problem.batch), program);
}

inline std::string describe(const Problem& problem) {
  const Mask mask = problem.operation->masks().front();
  return fmt::format("{} {} of {} in blocks of {}", problem.operation->name(),
                     problem.operation->parameters(), to_string(mask.shape()), mask.block().cols);
}

}  // namespace maskforge::test
