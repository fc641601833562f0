#include "problem/ops/attention_request.h"

#include "problem/ops/settings.h"

namespace maskforge {
namespace {

LayerPasses passes_of(const LayerSpec& spec) {
  using enum LayerPass;
  return {{forward, backward, decode},
          {spec.options<AttentionRequest>().page_size > 0 ? decode : forward}};
}

AttentionParameters attention_parameters(const LayerSpec& spec, i64 masks) {
  AttentionParameters parameters = spec.options<AttentionRequest>();
  copy_fields<AttentionParameters>(spec.linear_parameters(), parameters);
  if (spec.linear.live && spec.device_masks) refuse("masks are either live or on the device");
  const bool decodes = spec.distinct_passes().back() == LayerPass::decode;
  if (decodes && parameters.page_size == 0) refuse("decoding needs a page size");
  if (!decodes && (parameters.page_size > 0 || parameters.queries > 0))
    refuse("a page size and a number of queries apply only to the pass decode");
  if (!decodes && parameters.chained) refuse("of attention, only the pass decode can be chained");
  if (parameters.heads == 0) parameters.heads = static_cast<int>(masks);
  if (parameters.key_heads == 0) parameters.key_heads = parameters.heads;
  if (parameters.queries == 0) parameters.queries = 1;
  parameters.align_first = !spec.align_last;
  if (spec.linear.live) parameters.source = MaskSource::live;
  if (spec.device_masks) parameters.source = MaskSource::device;
  return parameters;
}

OperationPointer operation_of(const LayerSpec& spec, LayerPass pass, std::vector<Mask> masks,
                              std::optional<std::span<const i32>> /*slots*/) {
  const AttentionParameters parameters = attention_parameters(spec, std::ssize(masks));
  return attention_operation(pass_as<AttentionPass>(pass), std::move(masks), parameters);
}

OperationPointer stored(std::string_view name, std::string_view parameters,
                        const std::vector<Mask>& masks) {
  for (std::size_t pass = 0; pass < Attention::kNames.size(); ++pass) {
    if (name != Attention::kNames[pass]) continue;
    return std::make_shared<Attention>(static_cast<AttentionPass>(pass), masks,
                                       parse_canonical_json<AttentionParameters>(parameters));
  }
  return nullptr;
}

std::vector<Setting> settings() {
  return settings_of<AttentionParameters>(
      [](auto& spec) -> auto& { return spec.template options<AttentionRequest>(); });
}

}  // namespace

template <>
const RequestRules& request_rules<LayerKind::attention>() {
  static constexpr RequestRules kRules{settings, passes_of, operation_of, stored};
  return kRules;
}

}  // namespace maskforge
