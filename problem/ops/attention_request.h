// Requests for attention.
#pragma once

#include "problem/ops/attention.h"
#include "problem/ops/request.h"

namespace maskforge {

struct AttentionRequest {
  static const RequestRules kRules;

  AttentionParameters attention{.heads = 0, .key_heads = 0};
  static constexpr auto kParameters = &AttentionRequest::attention;
};

}  // namespace maskforge
