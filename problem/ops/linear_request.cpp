// Requests for linear and gated layers, for experts, and for convolutions.
#include "problem/ops/experts.h"
#include "problem/ops/settings.h"
#include "problem/ops/training.h"

namespace maskforge {
namespace {

LayerPasses passes_of(const LayerSpec& spec) {
  using enum LayerPass;
  if (spec.packs_weights()) return {{forward}, {forward}};
  const std::vector all{forward, input_gradient, weight_gradient};
  return {all, spec.may_be_live() ? all : std::vector{forward}};
}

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

OperationPointer operation_of(const LayerSpec& spec, LayerPass pass, std::vector<Mask> masks,
                              std::optional<std::span<const i32>> slots) {
  if (spec.op == LayerKind::experts) return experts_of(spec, pass_as<Pass>(pass), std::move(masks));
  if (std::ssize(masks) != spec.parts()) {
    refuse("{}, but {} {} given",
           spec.parts() == 2            ? "a gated layer has two masks, G and then U"
           : spec.op == LayerKind::conv ? "a convolution has one mask"
                                        : "a linear layer has one mask",
           masks.size(), masks.size() == 1 ? "is" : "are");
  }
  const LinearParameters parameters = spec.linear_parameters();
  if (spec.op == LayerKind::conv && !parameters.convolves())
    refuse("a convolution needs its kernel_width, and in two dimensions its kernel_height");
  if (spec.packs_weights()) return std::make_shared<Linear>(std::move(masks), parameters, false);
  return live_operation(pass_as<Pass>(pass), masks.front(), parameters, spec.capacity, slots);
}

OperationPointer stored(std::string_view name, std::string_view parameters,
                        const std::vector<Mask>& masks) {
  constexpr std::array kPassNames{Linear::kName, Linear::kTransposedName, WeightGradient::kName};
  constexpr std::array kConvNames{Linear::kConvName, Linear::kTransposedConvName,
                                  WeightGradient::kConvName};
  for (const Pass pass : kPasses) {
    const bool convolves = name == kConvNames.at(static_cast<std::size_t>(pass));
    if (!convolves && name != kPassNames.at(static_cast<std::size_t>(pass))) continue;
    const auto options = parse_canonical_json<LinearParameters>(parameters);
    if (options.convolves() != convolves)
      refuse("the operation {} {} kernel_width", name, convolves ? "needs a" : "has no");
    if (options.experts > 0) return experts_operation(pass, masks, options);
    if (pass == Pass::forward) return std::make_shared<Linear>(masks, options, false);
    if (masks.size() == 1) return live_operation(pass, masks.front(), options);
  }
  return nullptr;
}

std::vector<Setting> settings() {
  return settings_of<LinearParameters>([](auto& spec) -> auto& { return spec.linear; });
}

constexpr RequestRules kRules{settings, passes_of, operation_of, stored};

}  // namespace

template <>
const RequestRules& request_rules<LayerKind::linear>() {
  return kRules;
}

template <>
const RequestRules& request_rules<LayerKind::gated>() {
  return kRules;
}

template <>
const RequestRules& request_rules<LayerKind::conv>() {
  return kRules;
}

template <>
const RequestRules& request_rules<LayerKind::experts>() {
  return kRules;
}

}  // namespace maskforge
