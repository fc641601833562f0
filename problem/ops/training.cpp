#include "problem/ops/training.h"

#include "base/limits.h"
#include "maskforge/patterns.h"
#include "problem/ops/weight_gradient.h"

namespace maskforge {

std::shared_ptr<const Operation> live_operation(Pass pass, const Mask& mask,
                                                LinearParameters options,
                                                std::optional<i64> capacity,
                                                std::optional<std::span<const i32>> slots) {
  const i64 slot_count = capacity.value_or(mask.blocks());
  if (slot_count < mask.blocks()) {
    refuse("the mask stores {} blocks, but the layer's capacity is {}", mask.blocks(), slot_count);
  }
  if (const i64 all = mask.grid().rows * mask.grid().cols; slot_count > all) {
    refuse("the capacity is {}, but the matrix has only {} blocks", slot_count, all);
  }
  check_stored_values(slot_count, mask.block());
  if (slots && std::ssize(*slots) != mask.blocks())
    refuse("the mask stores {} blocks, but there are slots for {}", mask.blocks(), slots->size());
  const Slots own = slots ? Slots(*slots, slot_count) : Slots(mask.blocks(), slot_count);
  options.live = true;
  options.check(mask);
  options.bias &= pass == Pass::forward;
  if (pass == Pass::weight_gradient) return std::make_shared<WeightGradient>(mask, options, own);
  options.f32_gradient = false;
  return std::make_shared<Linear>(mask, options, own, pass == Pass::input_gradient);
}

// Only products and comparisons, so that every machine picks the same.
Mask typical_mask(const Mask& mask) {
  constexpr double kStep = 0.8408964152537145;
  constexpr double kHalfStep = 0.9170040432046712;
  const auto all = static_cast<double>(mask.grid().rows * mask.grid().cols);
  const auto blocks = static_cast<double>(std::max<i64>(1, mask.blocks()));
  double density = 1;
  while (density * kHalfStep * all > blocks) density *= kStep;
  return patterns::uniform(mask.shape(), mask.block(), density);
}

}  // namespace maskforge
