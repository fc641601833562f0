#include "problem/ops/layer_spec.h"

#include "problem/ops/training.h"
#include "problem/weights/quantized.h"

namespace maskforge {
namespace {

const RequestRules& rules_of(LayerKind op) { return *all_request_rules()[static_cast<int>(op)]; }

}  // namespace

std::span<const RequestRules* const> all_request_rules() {
  static const auto kRules = []<std::size_t... Kind>(std::index_sequence<Kind...> /*all*/) {
    return std::array{&request_rules<static_cast<LayerKind>(Kind)>()...};
  }
  (std::make_index_sequence<Names<LayerKind>::kNames.size()>());
  return kRules;
}

OperationPointer make_operation(std::string_view name, std::string_view parameters,
                                const std::vector<Mask>& masks) {
  for (const RequestRules* rules : all_request_rules()) {
    if (OperationPointer found = rules->stored(name, parameters, masks)) return found;
  }
  refuse("there is no operation {} with {} masks", excerpt(name), masks.size());
}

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
  const auto [known, by_default] = rules_of(op).passes(*this);
  if (passes.empty()) return by_default;
  std::set<LayerPass> asked = passes;
  if (known.back() == weight_gradient && asked.erase(backward) > 0)
    asked.insert({input_gradient, weight_gradient});
  for (const LayerPass pass : asked) {
    if (std::ranges::count(known, pass) > 0) continue;
    const bool needs_live = may_be_live() && pass != decode;
    refuse("the operation {} has no pass {}{}", name_of(op), name_of(pass),
           needs_live ? ", unless it is live" : "");
  }
  return {asked.begin(), asked.end()};
}

OperationPointer LayerSpec::operation(LayerPass pass, std::vector<Mask> masks,
                                      std::optional<std::span<const i32>> slots) const {
  return rules_of(op).operation(*this, pass, std::move(masks), slots);
}

OperationPointer LayerSpec::operation_to_tune(LayerPass pass, std::vector<Mask> masks) const {
  if (masks.empty() || !masks_change()) return operation(pass, std::move(masks));
  LayerSpec typical = *this;
  typical.capacity.reset();
  if (masks.size() > 1) operation(pass, masks);  // refuses masks that are not alike
  std::ranges::sort(masks, {}, &Mask::blocks);
  return typical.operation(pass, std::vector(masks.size(), typical_mask(masks[masks.size() / 2])));
}

std::vector<OperationPointer> LayerSpec::operations(const std::vector<Mask>& masks) const {
  std::vector<OperationPointer> all;
  for (const LayerPass pass : distinct_passes()) all.push_back(operation_to_tune(pass, masks));
  return all;
}

}  // namespace maskforge
