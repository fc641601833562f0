// A struct of options lists its fields once, in a static `fields(visit)`. Its canonical JSON, its
// flags and manifest keys, its checks of range and its copies from the public structs follow.
#pragma once

#include <limits>
#include <map>

#include "base/json.h"
#include "base/names.h"

// The first two arguments of `visit`: the key, and access to the member of that name in any struct.
#define MASKFORGE_FIELD(name) \
#name, [](auto& owner) -> decltype((owner.name)) { return owner.name; }

namespace maskforge {

// The one list of the kinds of layer. Each has its RequestRules in `*_request.cpp`.
enum class LayerKind { linear, gated, experts, attention, conv, token_attention, selection };

constexpr std::string_view noun_of(LayerKind /*any*/) { return "operation"; }

template <class... Kinds>
constexpr unsigned kinds(Kinds... each) {
  return ((1U << static_cast<int>(each)) | ...);
}
constexpr unsigned kAllKinds = ~0U;

struct FieldInfo {
  unsigned kinds = 0;          // of layer that take it as a flag or a manifest's key
  std::string_view help = {};  // an enumeration's names are appended
  i64 min = 0;                 // of a number
  i64 max = std::numeric_limits<int>::max();
  bool always = false;  // canonical JSON has it even at its default
};

// A table made of smaller ones. It is constructed from any of them, and the others keep their
// defaults.
template <class... Parts>
struct FieldParts : Parts... {
  constexpr FieldParts() = default;
  template <class... Given>
  requires(std::is_base_of_v<Given, FieldParts>&&...) constexpr FieldParts(
      const Given&... given) {  // NOLINT(google-explicit-constructor)
    ((static_cast<Given&>(*this) = given), ...);
  }

  template <class Visit>
  static void fields(Visit field) {
    (Parts::fields(field), ...);
  }
};

// Copies the table's fields that both structs have. An empty optional is not copied.
template <class Table, class From, class To>
void copy_fields(const From& from, To& to) {
  Table::fields([&](std::string_view /*key*/, auto member, const FieldInfo& /*info*/) {
    if constexpr (requires { member(to) = member(from); }) {
      member(to) = member(from);
    } else if constexpr (requires { member(to) = *member(from); }) {
      if (member(from)) member(to) = *member(from);
    }
  });
}

// Refuses numbers out of range, and enumerators that have no name.
template <class Table>
void check_fields(const Table& options) {
  Table::fields([&](std::string_view key, auto member, const FieldInfo& info) {
    const auto& value = member(options);
    using Value = std::remove_cvref_t<decltype(value)>;
    if constexpr (std::is_enum_v<Value>) {
      name_of(value);
    } else if constexpr (std::is_integral_v<Value>) {
      if (i64{value} < info.min || i64{value} > info.max)
        refuse("{} is {}, but must be from {} to {}", key, value, info.min, info.max);
    }
  });
}

// Texts must need no escapes.
template <class Table>
std::string canonical_json(const Table& options) {
  static const Table kDefaults;
  std::map<std::string_view, std::string> values;
  Table::fields([&](std::string_view key, auto member, const FieldInfo& info) {
    const auto& value = member(options);
    using Value = std::remove_cvref_t<decltype(value)>;
    if (value == member(kDefaults) && !info.always) return;
    if constexpr (std::is_enum_v<Value>) {
      values[key] = '"' + name_of(value) + '"';
    } else if constexpr (!std::is_integral_v<Value>) {
      values[key] = '"' + value + '"';
    } else {
      values[key] = fmt::format("{}", value);
    }
  });
  std::string json = "{";
  for (const auto& [key, value] : values)
    json += fmt::format("{}\"{}\":{}", json.size() > 1 ? "," : "", key, value);
  return json + '}';
}

template <class Table>
Table parse_canonical_json(std::string_view json) {
  Table options;
  const JsonValue object = JsonValue::parse(json);
  for (const JsonValue& given : object.members()) {
    bool is_known = false;
    Table::fields([&](std::string_view key, auto member, const FieldInfo& info) {
      using Value = std::remove_reference_t<decltype(member(options))>;
      if (key != given.key()) return;
      is_known = true;
      if constexpr (std::is_enum_v<Value>) {
        member(options) = parse_name<Value>(given.string());
      } else if constexpr (std::is_same_v<Value, bool>) {
        member(options) = given.boolean();
      } else if constexpr (std::is_same_v<Value, std::string>) {
        member(options) = given.string();
      } else {
        member(options) = static_cast<Value>(given.integer(info.min, info.max));
      }
    });
    if (!is_known) refuse("the operation has no parameter {}", excerpt(given.key()));
  }
  return options;
}

}  // namespace maskforge
