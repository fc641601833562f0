#include "problem/ops/settings.h"

#include <fmt/format.h>

#include "base/fields.h"
#include "base/limits.h"

namespace maskforge {
namespace {

using Form = Setting::Form;

void set_from(const JsonValue& value, const Setting& setting, LayerSpec& spec) {
  i64 number = 0;
  std::vector<std::string_view> names;
  if (setting.form == Form::toggle) number = value.boolean() ? 1 : 0;
  if (setting.form == Form::count) number = whole_number(value, setting.info.min, setting.info.max);
  if (setting.form == Form::name) names.emplace_back(value.string());
  if (setting.form == Form::names) {
    for (const JsonValue& item : value.items()) names.emplace_back(item.string());
  }
  setting.set(spec, number, names);
}

}  // namespace

void Setting::reject(std::string_view subject, LayerKind kind) const {
  std::vector<std::string_view> names;
  for (const std::string_view name : Names<LayerKind>::kNames) {
    if (applies_to(parse_name<LayerKind>(name))) names.push_back(name);
  }
  refuse("{} does not apply to the operation {}, but to {}", subject, name_of(kind),
         fmt::join(names, ", "));
}

std::span<const Setting> all_settings() {
  static const std::vector<Setting> kSettings = [] {
    std::vector<Setting> all = settings_of<LayerSpec>([](auto& spec) -> auto& { return spec; });
    std::set<const RequestRules*> seen;
    for (const RequestRules* rules : all_request_rules()) {
      if (seen.insert(rules).second) std::ranges::move(rules->settings(), std::back_inserter(all));
    }
    return all;
  }();
  return kSettings;
}

i64 whole_number(const JsonValue& value, i64 min, i64 max) {
  if (value.kind() == JsonValue::Kind::string) {
    if (const auto number = number_in(value.string(), min, max)) return *number;
  }
  return value.integer(min, max);
}

bool apply_setting(const JsonValue& member, LayerSpec& spec) {
  if (member.key() == "dtype") {
    spec.dtype = parse_spelling<DType>(member.string());
  } else if (member.key() == "batches") {
    std::vector<i64> batches;
    for (const JsonValue& batch : member.items())
      batches.push_back(whole_number(batch, 1, kMaxTuningBatch));
    spec.batches = buckets(batches);
  } else {
    const auto setting = std::ranges::find(all_settings(), member.key(), &Setting::key);
    if (setting == all_settings().end()) return false;
    set_from(member, *setting, spec);
  }
  return true;
}

std::string setting_keys() {
  std::string keys = "dtype, batches";
  for (const Setting& setting : all_settings()) keys += fmt::format(", {}", setting.key);
  return keys;
}

LayerSpec parse_layer_spec(std::string_view json) {
  LayerSpec spec;
  const JsonValue object = JsonValue::parse(json);
  for (const JsonValue& member : object.members()) {
    if (member.key() == "name") {
      spec.name = member.string();
    } else if (member.key() == "capacity") {
      spec.capacity = member.integer(0, kMaxBlocks);
    } else if (!apply_setting(member, spec)) {
      refuse("unknown key {}; use name, capacity, {}", excerpt(member.key()), setting_keys());
    }
  }
  for (const Setting& setting : all_settings()) {
    if (setting.is_set(spec) && !setting.applies_to(spec.op))
      setting.reject(excerpt(setting.key), spec.op);
  }
  if (spec.capacity && (!spec.may_be_live() || !spec.linear.live))
    refuse("a capacity applies only to live linear layers and convolutions");
  return spec;
}

}  // namespace maskforge
