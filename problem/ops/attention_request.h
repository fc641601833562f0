// Requests for attention.
#pragma once

#include "problem/ops/attention.h"

namespace maskforge {

// What a LayerSpec holds of attention. The numbers of heads default to that of the masks.
struct AttentionRequest : AttentionParameters {
  AttentionRequest() : AttentionParameters{.heads = 0, .key_heads = 0} {}
};

}  // namespace maskforge
