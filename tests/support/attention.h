// Seeded attention problems, and the check of a pass on any device.
#pragma once

#include "problem/ops/attention.h"
#include "support/problems.h"

namespace maskforge::test {

struct AttentionLimits {
  std::vector<i64> block_sides;
  std::vector<DType> dtypes;
  std::vector<int> head_sizes;
  i64 longest = 0;  // of either side of the masks
};

// Mods that use every operation between them, and all kinds of argument. Their scores are smooth,
// since at a kink the slope would depend on rounding.
std::span<const std::string_view> sample_mods();

// The same with a mod, and perhaps with full lists.
std::shared_ptr<const Attention> with_mod(const Attention& operation, std::string_view mod,
                                          Random& random);

// With any options and source, grouped heads, empty and full rows, and ragged shapes.
std::shared_ptr<const Attention> random_attention(AttentionPass pass, const AttentionLimits& limits,
                                                  Random& random);

// Each GPU family of attention, with each pass that it can do.
std::vector<std::pair<std::string, AttentionPass>> attention_families(const Target& target);

// One that the GPU family runs, with any of its configs.
std::pair<Problem, Config> random_attention_config(const std::string& family, AttentionPass pass,
                                                   const Target& target, i64 longest,
                                                   Random& random);

// Any config of a GPU family, for a problem with those head sizes, or none if the family has none.
std::optional<std::pair<Problem, Config>> random_config_with_sizes(const std::string& family,
                                                                   AttentionPass pass,
                                                                   const Target& target,
                                                                   std::pair<int, int> sizes,
                                                                   i64 longest, Random& random);
// Of Q and K, and of V.
constexpr std::array<std::pair<int, int>, 11> kOddHeadSizes{{{16, 16},
                                                             {48, 48},
                                                             {96, 96},
                                                             {80, 32},
                                                             {64, 128},
                                                             {112, 96},
                                                             {192, 128},
                                                             {160, 144},
                                                             {176, 176},
                                                             {32, 208},
                                                             {256, 256}}};

// Knobs of attention_wgmma that few of its configs have, each with its pass.
constexpr std::array<std::pair<std::string_view, AttentionPass>, 3> kRareKnobs{
    {{"key_ring", AttentionPass::backward},
     {"key_sliced", AttentionPass::backward},
     {"own_in_registers", AttentionPass::forward}}};

// Any config that has the knob, for a problem that may have a mod or odd head sizes.
std::pair<Problem, Config> random_config_with_knob(std::string_view knob, AttentionPass pass,
                                                   const Target& target, i64 longest,
                                                   Random& random);

// The same with other random masks.
std::shared_ptr<const Attention> with_other_masks(const Attention& operation, Random& random);

std::string describe(const Attention& operation);

// Makes one random call, and returns what is wrong, or "". Its sequences are whole, padded or
// packed, in any order of dimensions. All that must not be read is NaN, and outputs lie among guard
// bytes. On a GPU some sequences are too long, and some packed tokens in none. The results are
// compared with plain loops in f64.
std::string attention_error(const Device& device, const Attention& operation,
                            const Program& program, Random& random);
std::string attention_error(const Device& device, const Attention& operation, const Plan& plan,
                            const Executable& executable, Random& random);
std::string attention_error(const Device& device, const Attention& operation,
                            const std::function<void(Call)>& launch, Random& random);

}  // namespace maskforge::test
