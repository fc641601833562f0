// The names of enumerators in flags, JSON and the database.
#pragma once

#include <algorithm>
#include <array>
#include <optional>

#include "base/basics.h"

namespace maskforge {

// Specialise with `kWhat`, and with `kNames` in the enumerators' order.
template <class Enum>
struct Names;

template <>
struct Names<DType> {
  static constexpr std::string_view kWhat = "type";
  static constexpr std::array kNames{"f16", "bf16", "f32", "f64"};
};

template <>
struct Names<Activation> {
  static constexpr std::string_view kWhat = "activation";
  static constexpr std::array kNames{"none", "relu", "gelu", "gelu_tanh", "silu"};
};

template <>
struct Names<Quantization> {
  static constexpr std::string_view kWhat = "quantization";
  static constexpr std::array kNames{"none", "fp8", "int8", "int4"};
};

template <class Enum>
std::string name_of(Enum value) {
  const auto index = static_cast<std::size_t>(value);
  if (index >= Names<Enum>::kNames.size()) refuse("{} is no {}", index, Names<Enum>::kWhat);
  return Names<Enum>::kNames[index];
}

template <class Enum>
std::string all_names() {
  std::string list;
  for (const char* name : Names<Enum>::kNames)
    list += (list.empty() ? "" : ", ") + std::string(name);
  return list;
}

template <class Enum>
std::optional<Enum> find_name(std::string_view name) {
  const auto& names = Names<Enum>::kNames;
  const auto found = std::find(names.begin(), names.end(), name);
  if (found == names.end()) return std::nullopt;
  return static_cast<Enum>(found - names.begin());
}

template <class Enum>
Enum parse_name(std::string_view name) {
  if (const std::optional<Enum> value = find_name<Enum>(name)) return *value;
  refuse("unknown {} {}; use one of {}", Names<Enum>::kWhat, excerpt(name), all_names<Enum>());
}

}  // namespace maskforge
