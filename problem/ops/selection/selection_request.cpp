// Requests for a selection. They keep their options in attention's AttentionRequest.
#include "problem/ops/attention_request.h"
#include "problem/ops/selection/selection.h"
#include "problem/ops/settings.h"

namespace maskforge {
namespace {

Mask only(std::vector<Mask> masks) {
  if (masks.size() == 1) return std::move(masks.front());
  refuse("a selection takes one mask, for its shape and block, and not {}", masks.size());
}

std::vector<Setting> settings() { return {}; }

LayerPasses passes_of(const LayerSpec& /*spec*/) {
  return {{LayerPass::forward}, {LayerPass::forward}};
}

OperationPointer operation_of(const LayerSpec& spec, LayerPass /*pass*/, std::vector<Mask> masks,
                              std::optional<std::span<const i32>> /*slots*/) {
  return std::make_shared<Selection>(only(std::move(masks)),
                                     attention_options<SelectionParameters>(spec));
}

OperationPointer stored(std::string_view name, std::string_view parameters,
                        const std::vector<Mask>& masks) {
  if (name != Selection::kName) return nullptr;
  return std::make_shared<Selection>(only(masks),
                                     parse_canonical_json<SelectionParameters>(parameters));
}

}  // namespace

template <>
const RequestRules& request_rules<LayerKind::selection>() {
  static constexpr RequestRules kRules{settings, passes_of, operation_of, stored};
  return kRules;
}

}  // namespace maskforge
