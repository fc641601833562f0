// The names of enumerators in flags, JSON and the database.
#pragma once

#include <algorithm>
#include <array>
#include <optional>

#include "base/basics.h"

namespace maskforge {

// As the source spells it, or empty for a number that is no enumerator. GCC and Clang end the
// function's signature in "::name]" or in ")number]".
template <auto Value>
constexpr auto spelling_of() {
  const std::string_view signature = __PRETTY_FUNCTION__;
  const std::size_t before = signature.find_last_of(":)");
  return signature[before] == ':' ? signature.substr(before + 1, signature.size() - before - 2)
                                  : std::string_view();
}

// Of a scoped enum that counts up from 0.
template <class Enum, int... Found>
constexpr auto spellings_of() {
  constexpr int kNext = sizeof...(Found);
  if constexpr (spelling_of<Enum{kNext}>().empty()) {
    return std::array{spelling_of<Enum{Found}>()...};
  } else {
    return spellings_of<Enum, Found..., kNext>();
  }
}

// What messages call an enum's values. Each enum that has names declares its own beside it.
constexpr std::string_view noun_of(DType /*any*/) { return "type"; }
constexpr std::string_view noun_of(Activation /*any*/) { return "activation"; }
constexpr std::string_view noun_of(Norm /*any*/) { return "norm"; }
constexpr std::string_view noun_of(Quantization /*any*/) { return "quantization"; }
constexpr std::string_view noun_of(Objective /*any*/) { return "objective"; }

// The enumerators are the names, so renaming one changes flags and files.
template <class Enum>
struct Names {
  static constexpr std::string_view kWhat = noun_of(Enum{});
  static constexpr std::array kNames = spellings_of<Enum>();
};

template <class Enum>
std::string name_of(Enum value) {
  const auto index = static_cast<std::size_t>(value);
  if (index >= Names<Enum>::kNames.size()) refuse("{} is no {}", index, Names<Enum>::kWhat);
  return std::string(Names<Enum>::kNames[index]);
}

template <class Enum>
std::string all_names() {
  std::string list;
  for (const std::string_view name : Names<Enum>::kNames)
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
