// Requests for attention.
#pragma once

#include "problem/ops/attention.h"
#include "problem/ops/layer_spec.h"

namespace maskforge {

// What a LayerSpec holds of attention. The numbers of heads default to that of the masks.
struct AttentionRequest : AttentionParameters {
  AttentionRequest() : AttentionParameters{.heads = 0, .key_heads = 0} {}
};

// For an operation that shares some of those options, and has one mask for all heads.
template <class Options>
Options attention_options(const LayerSpec& spec) {
  Options options;
  copy_fields<Options>(spec.options<AttentionRequest>(), options);
  copy_fields<Options>(spec.linear_parameters(), options);
  options.heads = std::max(options.heads, 1);
  if (options.key_heads == 0) options.key_heads = options.heads;
  options.align_first = !spec.align_last;
  return options;
}

}  // namespace maskforge
