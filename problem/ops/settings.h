// The fields of a LayerSpec as users write them: as flags, and as the keys of JSON.
#pragma once

#include <functional>

#include "problem/ops/layer_spec.h"

namespace maskforge {

struct Setting {
  enum class Form { toggle, count, name, names };

  std::string_view key;
  FieldInfo info;
  Form form;
  std::string help;
  std::function<bool(const LayerSpec&)> is_set;  // it differs from the default
  // A toggle or a count takes the number, and the others the names. With 0 and none, it is reset.
  std::function<void(LayerSpec&, i64 number, std::span<const std::string_view> names)> set;

  bool applies_to(LayerKind kind) const { return (info.kinds & kinds(kind)) != 0; }
  // Refuses it for a kind to which it does not apply. `subject` names it as the user did.
  [[noreturn]] void reject(std::string_view subject, LayerKind kind) const;
};

std::span<const Setting> all_settings();

// Also in quotes, as templates and shell scripts write it.
i64 whole_number(const JsonValue& value, i64 min, i64 max);

// Returns whether the member is a setting, "dtype" or "batches".
bool apply_setting(const JsonValue& member, LayerSpec& spec);
std::string setting_keys();

// An object of those, with "name" and "capacity". Each must apply to its operation.
LayerSpec parse_layer_spec(std::string_view json);

}  // namespace maskforge
