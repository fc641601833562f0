#include "problem/ops/layer_spec.h"

#include "problem/ops/experts.h"
#include "problem/ops/training.h"
#include "problem/weights/quantized.h"

namespace maskforge {
namespace {

using OperationPointer = std::shared_ptr<const Operation>;

OperationPointer experts_of(const LayerSpec& spec, Pass pass, std::vector<Mask> masks) {
  const int parts = spec.parts();
  const int experts = spec.linear.experts;
  const i64 given = std::ssize(masks) / parts;
  if (masks.size() % parts != 0)
    refuse("gated experts have two masks each, G and then U, but {} are given", masks.size());
  if (experts > 0 && given != 1 && given != experts)
    refuse("there are {} experts, but masks for {}; give those of all, or of one", experts, given);
  while (std::ssize(masks) < i64{experts} * parts) masks.push_back(masks[masks.size() - parts]);
  LinearParameters parameters = spec.linear_parameters();
  parameters.experts = static_cast<int>(masks.size() / parts);
  return experts_operation(pass, masks, parameters);
}

AttentionParameters attention_parameters(const LayerSpec& spec, i64 masks) {
  AttentionParameters parameters = spec.attention;
  copy_fields<AttentionParameters>(spec.linear_parameters(), parameters);
  if (spec.linear.live && spec.device_masks) refuse("masks are either live or on the device");
  const bool decodes = spec.distinct_passes().back() == LayerPass::decode;
  if (decodes && parameters.page_size == 0) refuse("decoding needs a page size");
  if (!decodes && (parameters.page_size > 0 || parameters.queries > 0))
    refuse("a page size and a number of queries apply only to the pass decode");
  if (parameters.heads == 0) parameters.heads = static_cast<int>(masks);
  if (parameters.key_heads == 0) parameters.key_heads = parameters.heads;
  if (parameters.queries == 0) parameters.queries = 1;
  parameters.align_first = !spec.align_last;
  if (spec.linear.live) parameters.source = MaskSource::live;
  if (spec.device_masks) parameters.source = MaskSource::device;
  return parameters;
}

}  // namespace

LinearParameters LayerSpec::linear_parameters() const {
  LinearParameters parameters = linear;
  if (!dtype) refuse("the layer has no dtype; use one of {}", all_names<DType>());
  parameters.dtype = *dtype;
  parameters.gated = parts() == 2;
  if (is_integer(linear.quantization) && linear.group == 0)
    parameters.group = LinearOptions().group;
  return parameters;
}

std::vector<LayerPass> LayerSpec::distinct_passes() const {
  using enum LayerPass;
  std::vector known{forward};
  if (op == LayerKind::attention) {
    known.insert(known.end(), {backward, decode});
  } else if (!packs_weights()) {
    known.insert(known.end(), {input_gradient, weight_gradient});
  }
  if (passes.empty() && op == LayerKind::linear) return known;
  if (passes.empty()) return {attention.page_size > 0 ? decode : forward};
  std::set<LayerPass> asked = passes;
  if (known.back() == weight_gradient && asked.erase(backward) > 0)
    asked.insert({input_gradient, weight_gradient});
  for (const LayerPass pass : asked) {
    if (std::ranges::count(known, pass) > 0) continue;
    const bool needs_live = op == LayerKind::linear && pass != decode;
    refuse("the operation {} has no pass {}{}", name_of(op), name_of(pass),
           needs_live ? ", unless it is live" : "");
  }
  return {asked.begin(), asked.end()};
}

OperationPointer LayerSpec::operation(LayerPass pass, std::vector<Mask> masks,
                                      std::optional<std::span<const i32>> slots) const {
  if (op == LayerKind::experts) return experts_of(*this, pass_as<Pass>(pass), std::move(masks));
  if (op == LayerKind::attention) {
    const AttentionParameters parameters = attention_parameters(*this, std::ssize(masks));
    return attention_operation(pass_as<AttentionPass>(pass), std::move(masks), parameters);
  }
  if (std::ssize(masks) != parts()) {
    refuse(
        "{}, but {} {} given",
        parts() == 2 ? "a gated layer has two masks, G and then U" : "a linear layer has one mask",
        masks.size(), masks.size() == 1 ? "is" : "are");
  }
  if (packs_weights())
    return std::make_shared<Linear>(std::move(masks), linear_parameters(), false);
  return live_operation(pass_as<Pass>(pass), masks.front(), linear_parameters(), capacity, slots);
}

OperationPointer LayerSpec::operation_to_tune(LayerPass pass, std::vector<Mask> masks) const {
  if (masks.empty() || (!linear.live && !device_masks)) return operation(pass, std::move(masks));
  LayerSpec typical = *this;
  typical.capacity.reset();
  if (op == LayerKind::attention) operation(pass, masks);  // refuses masks that are not alike
  std::ranges::sort(masks, {}, &Mask::blocks);
  return typical.operation(pass, std::vector(masks.size(), typical_mask(masks[masks.size() / 2])));
}

std::vector<OperationPointer> LayerSpec::operations(const std::vector<Mask>& masks) const {
  std::vector<OperationPointer> all;
  for (const LayerPass pass : distinct_passes()) all.push_back(operation_to_tune(pass, masks));
  return all;
}

}  // namespace maskforge
