// Seeded problems of gated layers, experts, quantized weights, and norms and RoPE, and their check
// on any device.
#pragma once

#include "support/training.h"

namespace maskforge::test {

enum class Variant {
  gated,
  experts,
  experts_dx,
  experts_dw,
  integers,
  fp8,
  fused,
  rotated,
  deferred
};

inline constexpr std::array kVariants{Variant::gated,      Variant::experts,  Variant::experts_dx,
                                      Variant::experts_dw, Variant::integers, Variant::fp8,
                                      Variant::fused,      Variant::rotated,  Variant::deferred};

// The families that compute it.
std::vector<std::string> families_of(Variant variant, const Target& target);

struct VariantCase {
  Problem problem;
  Config config;
  Binding binding;
  std::string description;
};

// Small and ragged, with any of the family's candidates. Experts are gated or not, and some dense.
VariantCase random_variant(const std::string& family, Variant variant, const Target& target,
                           Random& random);

// The family's best guess in that layout that rotates Q and K itself. In BSR, some heads are empty.
VariantCase rotating_case(const std::string& family, Layout layout, const Target& target);

// Runs the program at one batch, and returns what is wrong, or "". Experts get random ends: some
// runs are empty or long, and ends may fall, pass the batch or stop short of it.
std::string variant_error(const Device& device, const Operation& operation, const Program& program,
                          i64 batch, Random& random);

// The same for a program of Variant::rotated, without a cache, and with slots that are scattered,
// negative or past the end.
std::string slots_error(const Device& device, const Operation& operation, const Program& program,
                        i64 batch);

}  // namespace maskforge::test
