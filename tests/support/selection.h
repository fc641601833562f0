// Seeded selections, with their rules.
#pragma once

#include "maskforge/patterns.h"
#include "problem/ops/selection/selection.h"
#include "support/problems.h"

namespace maskforge::test {

struct SelectionCase {
  Problem problem;
  TestCase test;
  std::string description;
};

// `odd` ones have the types and head sizes that only a CPU takes.
inline std::shared_ptr<const Selection> draw_selection(Random& random, bool odd = false) {
  SelectionParameters options;
  options.dtype =
      odd ? pick(random, {DType::f32, DType::f64}) : pick(random, {DType::bf16, DType::f16});
  options.key_heads = pick(random, {1, 2});
  options.heads = options.key_heads * pick(random, {1, 3});
  options.head_size = pick(random, {16, 48, 64, 96, 128, 256}) - (odd ? 5 : 0);
  options.causal = random.below(2) > 0;
  options.window = pick(random, {0, 0, 20, 300});
  options.align_first = random.below(2) > 0;
  const Shape shape{pick(random, {5, 130, 700, 1500}), pick(random, {20, 131, 700, 2500})};
  const Shape block{pick(random, {16, 48, 128}), pick(random, {16, 16, 32, 80})};
  return std::make_shared<Selection>(patterns::uniform(shape, block, 0), options);
}

inline SelectionCase random_selection(Random& random, bool odd = false) {
  const auto operation = draw_selection(random, odd);
  const Shape shape = operation->mask().shape();
  const Shape block = operation->mask().block();
  SelectionRule rule{
      .count = pick(random, {0, 1, 4, 40}), .local = random.below(3), .first = random.below(2)};
  rule.share = rule.count == 0 ? pick(random, {0.3, 0.9, 1.0}) : pick(random, {0.0, 0.0, 0.5});
  if (random.below(4) == 0) rule.text_start = random.below(shape.cols + 50);
  const i64 batch = 1 + random.below(3);
  return {{operation, batch},
          operation->test_case(batch, rule),
          fmt::format("{} of {} in blocks of {}: count {}, share {}, local {}, first {}, text {}",
                      operation->parameters(), to_string(shape), to_string(block), rule.count,
                      rule.share, rule.local, rule.first, rule.text_start.value_or(-1))};
}

// Returns what is wrong, or "".
inline std::string selection_error(const Device& device, const SelectionCase& own) {
  const Config config = all_candidates(own.problem, device.target()).at(0).config;
  return placed_error(device, own.test, compile(device, own.problem, config, Binding::baked));
}

}  // namespace maskforge::test
