#include "problem/ops/layer_spec.h"

#include "problem/ops/training.h"
#include "problem/weights/quantized.h"

namespace maskforge {
namespace {

const RequestRules& rules_of(LayerKind op) {
  const RequestRules* rules = nullptr;
  Requests::for_each_part([&]<class Part>(std::type_identity<Part> /*part*/) {
    if ((Part::kRules.kinds & kinds(op)) != 0) rules = &Part::kRules;
  });
  if (rules == nullptr) fail("no operation takes requests for {}", name_of(op));
  return *rules;
}

}  // namespace

OperationPointer make_operation(std::string_view name, std::string_view parameters,
                                const std::vector<Mask>& masks) {
  OperationPointer found;
  Requests::for_each_part([&]<class Part>(std::type_identity<Part> /*part*/) {
    if (!found) found = Part::kRules.stored(name, parameters, masks);
  });
  if (!found) refuse("there is no operation {} with {} masks", excerpt(name), masks.size());
  return found;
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
    const bool needs_live = op == LayerKind::linear && pass != decode;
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
