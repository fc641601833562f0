#pragma once

#include "generator/family.h"

namespace maskforge {

// The SMs that a persistent kernel may use. A limit of 0 is none.
inline int usable_processors(const Target& target, int sm_limit) {
  return sm_limit > 0 ? std::min(sm_limit, target.processors) : target.processors;
}

// A live plan's table, with zeros up to the length that holds any mask's.
std::vector<u32> padded(std::vector<u32> words, i64 length);

// As device code spells it. GCC and Clang end this function's signature in "Type]".
template <class Value>
auto spelled(Value value) {
  if constexpr (std::is_enum_v<Value>) {
    std::string_view type = __PRETTY_FUNCTION__;
    type.remove_prefix(type.find_last_of(": ") + 1);
    type.remove_suffix(1);
    return fmt::format("{}::{}", type, spellings_of<Value>().at(static_cast<int>(value)));
  } else {
    return value;
  }
}

// Writes a kernel's source, its spec and its launch together, so that they cannot drift apart. The
// source is one include, a config with named fields, tables, and a call of the template of the same
// name, whose structs receive what is added here, in order.
//
// Only numbers and names from the generator itself go into a source, never a user's text.
class KernelBuilder {
 public:
  KernelBuilder(Config config, Binding binding);
  // A kernel that runs after those of a plan, from the template of that name.
  KernelBuilder(Plan earlier, std::string name, Binding binding);

  void set_config(std::string type) { config_type_ = std::move(type); }
  // An int, a bool or an enumerator. Fields come in any order, and the others keep their defaults.
  template <class Value>
  void field(std::string_view name, Value value) {
    launch_.spec.fields.emplace(name, static_cast<i64>(value));
    fields_ += fmt::format("  c.{} = {};\n", name, spelled(value));
  }

  // For MASKFORGE_FIELDS.
  template <class... Values>
  void fields(std::string_view list, Values... values) {
    const auto next_name = [&] {
      list.remove_prefix(list.find('.') + 1);
      const std::string_view name = list.substr(0, list.find(','));
      list.remove_prefix(name.size());
      return name;
    };
    (field(next_name(), values), ...);
  }

  void input(std::string_view name, int buffer);
  void output(std::string_view name, int buffer);
  // `growing` adds bytes that depend on a scalar of the call.
  void workspace(std::string_view name, i64 bytes, Quantity growing = {});
  void scalar(std::string_view name, int slot);
  void scalars(std::initializer_list<std::pair<const char*, int>> slots);
  void tensor_map(std::string_view name, TensorMapArgument map);
  // Compiled in if baked, and passed at launch if live.
  void constant(std::string_view name, i64 value);
  void table(std::string_view name, std::vector<u32> words);
  void next_struct();
  // What is added in between fills a member that is a struct itself. Its name leads theirs.
  // The elements of an array are named by their numbers.
  void begin_member(std::string_view name, bool is_array = false);
  void end_member();
  // Generated code, which follows the config. The spec has what it means, as a table of characters.
  void define(std::string_view name, std::string_view code, std::string_view meaning);

  void require(const Requirement& requirement);

  struct Geometry {
    std::array<Quantity, 3> grid;
    int threads = 0;
    int shared_bytes = 0;
    int ctas_per_sm = 1;  // that must fit, which caps the registers
    int cluster = 1;
    bool chained = false;
    int cluster_y = 1;
  };
  Plan finish(const Geometry& geometry) &&;

 private:
  void parameter(std::string_view type, std::string_view name, Argument argument);
  std::string full_name(std::string_view name) const;
  void pass(std::string_view name, std::string_view prefix = "");

  std::string name_;
  Binding binding_;
  Plan plan_;
  KernelLaunch launch_;
  std::string config_type_;
  std::string fields_;
  std::string globals_;
  std::vector<std::string> parameters_;
  std::vector<std::vector<std::string>> structs_{1};
  std::string member_;
  bool in_array_ = false;
};

// For persistent CTAs: adds the kernel that zeroes their job counters. The next may be chained to
// it.
Plan with_reset(Plan plan);

// Gives the kernel's config the values of these members of the host's, as in (kernel, c.a, c.b).
#define MASKFORGE_FIELDS(kernel, ...) (kernel).fields(#__VA_ARGS__, __VA_ARGS__)

}  // namespace maskforge
