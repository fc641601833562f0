// What an operation tells a LayerSpec, which turns requests for layers into operations.
#pragma once

#include "problem/operation.h"
#include "problem/ops/field_table.h"

namespace maskforge {

struct LayerSpec;
struct Setting;

using OperationPointer = std::shared_ptr<const Operation>;

// Where the backward pass is two products, `backward` stands for both.
enum class LayerPass { forward, backward, input_gradient, weight_gradient, decode };

constexpr std::string_view noun_of(LayerPass /*any*/) { return "pass"; }

// The pass of the same name in another enumeration.
template <class To, class From>
To pass_as(From pass) {
  return parse_name<To>(name_of(pass));
}

struct LayerPasses {
  std::vector<LayerPass> known;
  std::vector<LayerPass> by_default;
};

struct RequestRules {
  // Of the options that it keeps in a LayerSpec; see settings_of().
  std::vector<Setting> (*settings)();
  LayerPasses (*passes)(const LayerSpec& spec);
  OperationPointer (*operation)(const LayerSpec& spec, LayerPass pass, std::vector<Mask> masks,
                                std::optional<std::span<const i32>> slots);
  // As make_operation, but null for a name that is not theirs.
  OperationPointer (*stored)(std::string_view name, std::string_view parameters,
                             const std::vector<Mask>& masks);
};

// Each operation's `*_request.cpp` defines this for its kinds.
template <LayerKind Kind>
const RequestRules& request_rules();

// Those of each kind, by its number. Kinds may share theirs.
std::span<const RequestRules* const> all_request_rules();

}  // namespace maskforge
