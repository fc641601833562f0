// Requests for linear and gated layers, and for experts.
#pragma once

#include "problem/ops/linear.h"
#include "problem/ops/request.h"

namespace maskforge {

struct LinearRequest {
  static const RequestRules kRules;

  LinearParameters linear;  // other operations take `live` and the resources from here too
  static constexpr auto kParameters = &LinearRequest::linear;
};

}  // namespace maskforge
