// The fields of a LayerSpec as users write them: as flags, and as the keys of JSON.
#pragma once

#include <functional>

#include "base/spellings.h"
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

// `access` leads from a LayerSpec to the field.
template <class Access>
Setting make_setting(std::string_view key, Access access, const FieldInfo& info) {
  using Form = Setting::Form;
  using Words = std::span<const std::string_view>;
  const LayerSpec defaults;
  const auto& initial = access(defaults);
  using Value = std::remove_cvref_t<decltype(initial)>;
  Setting setting{key, info, Form::count, std::string(info.help)};
  if constexpr (std::is_same_v<Value, bool>) {
    setting.form = Form::toggle;
  } else if constexpr (std::is_enum_v<Value>) {
    setting.form = Form::name;
    setting.help += all_names<Value>();
  } else if constexpr (std::is_same_v<Value, std::string>) {
    setting.form = Form::name;
  } else if constexpr (!std::is_integral_v<Value>) {
    setting.form = Form::names;
    setting.help += all_names<typename Value::value_type>();
  }
  setting.is_set = [=](const LayerSpec& spec) { return access(spec) != initial; };
  setting.set = [=](LayerSpec& spec, [[maybe_unused]] i64 number, [[maybe_unused]] Words names) {
    Value& value = access(spec) = initial;
    if constexpr (std::is_integral_v<Value>) {
      if (number != 0) value = static_cast<Value>(number);
    } else if constexpr (std::is_enum_v<Value>) {
      if (!names.empty()) value = parse_spelling<Value>(names.front());
    } else if constexpr (std::is_same_v<Value, std::string>) {
      if (!names.empty()) value = names.front();
    } else {
      for (const std::string_view name : names)
        value.insert(parse_spelling<typename Value::value_type>(name));
    }
  };
  return setting;
}

// Those of a field table, to which `part` leads from a LayerSpec.
template <class Table, class Part>
std::vector<Setting> settings_of(Part part) {
  std::vector<Setting> settings;
  Table::fields([&](std::string_view key, auto member, const FieldInfo& info) {
    const auto access = [=](auto& spec) -> auto& { return member(part(spec)); };
    if (info.kinds != 0) settings.push_back(make_setting(key, access, info));
  });
  return settings;
}

std::span<const Setting> all_settings();

// Also in quotes, as templates and shell scripts write it.
i64 whole_number(const JsonValue& value, i64 min, i64 max);

// Returns whether the member is a setting, "dtype" or "batches".
bool apply_setting(const JsonValue& member, LayerSpec& spec);
std::string setting_keys();

// An object of those, with "name" and "capacity". Each must apply to its operation.
LayerSpec parse_layer_spec(std::string_view json);

}  // namespace maskforge
