// Requests for token attention. They keep what they share with attention in its AttentionRequest.
#include "problem/ops/attention_request.h"
#include "problem/ops/settings.h"
#include "problem/ops/tokens/token_attention.h"

namespace maskforge {
namespace {

LayerPasses passes_of(const LayerSpec& spec) {
  using enum LayerPass;
  const auto& options = spec.options<AttentionRequest>();
  return {{forward, backward, decode},
          {options.page_size > 0 || options.queries > 0 ? decode : forward}};
}

Mask only(std::vector<Mask> masks) {
  if (masks.size() == 1) return std::move(masks.front());
  refuse("token attention takes one mask, for its block and the shape to tune for, and not {}",
         masks.size());
}

OperationPointer operation_of(const LayerSpec& spec, LayerPass pass, std::vector<Mask> masks,
                              std::optional<std::span<const i32>> /*slots*/) {
  auto options = attention_options<TokenParameters>(spec);
  copy_fields<TokenParameters>(spec.options<TokenListOptions>(), options);
  if (spec.distinct_passes().back() != LayerPass::decode &&
      (options.page_size > 0 || options.queries > 0)) {
    refuse("a page size and a number of queries apply only to the pass decode");
  }
  options.queries = std::max(options.queries, 1);
  return std::make_shared<TokenAttention>(pass_as<AttentionPass>(pass), only(std::move(masks)),
                                          options);
}

OperationPointer stored(std::string_view name, std::string_view parameters,
                        const std::vector<Mask>& masks) {
  const auto* const found = std::ranges::find(TokenAttention::kNames, name);
  if (found == TokenAttention::kNames.end()) return nullptr;
  return std::make_shared<TokenAttention>(
      static_cast<AttentionPass>(found - TokenAttention::kNames.begin()), only(masks),
      parse_canonical_json<TokenParameters>(parameters));
}

std::vector<Setting> settings() {
  return settings_of<TokenListOptions>(
      [](auto& spec) -> auto& { return spec.template options<TokenListOptions>(); });
}

}  // namespace

template <>
const RequestRules& request_rules<LayerKind::token_attention>() {
  static constexpr RequestRules kRules{settings, passes_of, operation_of, stored};
  return kRules;
}

}  // namespace maskforge
