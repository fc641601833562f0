#include "generator/cpu/attention/attention_kernel.h"

namespace maskforge::cpu {

i64 heads_in_tile(const Attention& operation) {
  const AttentionParameters& options = operation.options();
  if (operation.pass() != AttentionPass::decode) return 1;
  return std::min(operation.heads_per_mask(), options.heads / options.key_heads);
}

Plan attention_plan(const Attention& operation, const Target& target, const Config& config,
                    Binding binding) {
  return operation.pass() == AttentionPass::backward
             ? attention_backward_plan(operation, target, config, binding)
             : attention_forward_plan(operation, target, config, binding);
}

}  // namespace maskforge::cpu
