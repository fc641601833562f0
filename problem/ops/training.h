// The operations of a live layer.
#pragma once

#include "maskforge/live_linear.h"
#include "problem/ops/linear.h"

namespace maskforge {

constexpr std::string_view noun_of(Pass /*any*/) { return "pass"; }

inline constexpr std::array kPasses{Pass::forward, Pass::input_gradient, Pass::weight_gradient};

// `options` are the layer's; each pass keeps those that concern it. By default the capacity is the
// mask's blocks, and they take the first slots.
std::shared_ptr<const Operation> live_operation(Pass pass, const Mask& mask,
                                                LinearParameters options,
                                                std::optional<i64> capacity = {},
                                                std::optional<std::span<const i32>> slots = {});

// What a live layer is tuned on, since its own mask will not last: a random one of its shape and
// block, and of its density to the nearest quarter of an octave.
Mask typical_mask(const Mask& mask);

}  // namespace maskforge
