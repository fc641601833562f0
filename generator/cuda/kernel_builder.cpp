#include "generator/cuda/kernel_builder.h"

#include <fmt/format.h>

#include <algorithm>

#include "templates/common/config.cuh"
#include "templates/embedded.h"

namespace maskforge {
namespace {

// NVRTC takes about 4 s for a million entries.
constexpr std::size_t kMaxBakedWords = 100'000;

std::string header_of(std::string_view kernel) {
  for (const char* const folder :
       {"linear", "linear/fused", "fine", "wgrad", "attention", "tokens", "selection", "common"}) {
    std::string name = fmt::format("templates/{}/{}.cuh", folder, kernel);
    const auto is_it = [&](const EmbeddedFile& file) { return file.name == name; };
    if (std::ranges::any_of(embedded_templates(), is_it)) return name;
  }
  fail("the kernel {} has no template", kernel);
}

}  // namespace

std::vector<u32> padded(std::vector<u32> words, i64 length) {
  if (std::ssize(words) > length)
    fail("a table of {} words has a capacity of {}", words.size(), length);
  words.resize(length);
  return words;
}

KernelBuilder::KernelBuilder(Config config, Binding binding)
    : name_(config.family), binding_(binding), plan_{.config = std::move(config)} {}

KernelBuilder::KernelBuilder(Plan earlier, std::string name, Binding binding)
    : name_(std::move(name)), binding_(binding), plan_(std::move(earlier)) {}

void KernelBuilder::input(std::string_view name, int buffer) {
  parameter("const void*", name, BufferArgument{buffer});
}

void KernelBuilder::output(std::string_view name, int buffer) {
  parameter("void*", name, BufferArgument{buffer});
}

void KernelBuilder::workspace(std::string_view name, i64 bytes, Quantity growing) {
  plan_.workspace_bytes = std::max(plan_.workspace_bytes, bytes);
  if (growing.scalar >= 0) plan_.growing_workspace = growing;
  parameter("void*", name, WorkspaceArgument{});
}

void KernelBuilder::scalar(std::string_view name, int slot) {
  parameter("i64", name, Quantity{.scalar = slot});
}

void KernelBuilder::scalars(std::initializer_list<std::pair<const char*, int>> slots) {
  for (const auto& [name, slot] : slots) scalar(name, slot);
}

void KernelBuilder::tensor_map(std::string_view name, TensorMapArgument map) {
  parameter("const __grid_constant__ TensorMap", name, std::move(map));
}

void KernelBuilder::constant(std::string_view name, i64 value) {
  if (binding_ == Binding::live) return parameter("i64", name, Quantity::constant(value));
  globals_ += fmt::format("constexpr i64 {} = {};\n", full_name(name), value);
  launch_.spec.constants.emplace(full_name(name), value);
  pass(name);
}

void KernelBuilder::table(std::string_view name, std::vector<u32> words) {
  if (words.empty()) words.push_back(0);  // C++ has no empty arrays
  if (binding_ == Binding::baked && words.size() <= kMaxBakedWords) {
    constexpr std::size_t kPerLine = 12;
    globals_ += fmt::format("__device__ const __align__(128) u32 {}[] = {{\n", full_name(name));
    for (std::size_t i = 0; i < words.size(); i += kPerLine) {
      const auto line = std::span(words).subspan(i, std::min(kPerLine, words.size() - i));
      globals_ += fmt::format("    {},\n", fmt::join(line, ", "));
    }
    globals_ += "};\n";
    launch_.spec.tables.emplace(full_name(name), std::move(words));
    pass(name);
  } else {
    parameter("const u32* __restrict__", name,
              TableArgument{static_cast<int>(plan_.tables.size())});
    plan_.tables.push_back(std::move(words));
  }
}

void KernelBuilder::next_struct() { structs_.emplace_back(); }

void KernelBuilder::begin_member(std::string_view name, bool is_array) {
  in_array_ = is_array;
  member_ = name;
  next_struct();
}

void KernelBuilder::end_member() {
  std::string member = fmt::format(".{} = {{{}}}", member_, fmt::join(structs_.back(), ", "));
  structs_.pop_back();
  structs_.back().push_back(std::move(member));
  member_.clear();
  in_array_ = false;
}

void KernelBuilder::define(std::string_view name, std::string_view code, std::string_view meaning) {
  globals_ += code;
  launch_.spec.tables.emplace(name, std::vector<u32>(meaning.begin(), meaning.end()));
}

std::string KernelBuilder::full_name(std::string_view name) const {
  return member_.empty() ? std::string(name) : fmt::format("{}_{}", member_, name);
}

void KernelBuilder::require(const Requirement& requirement) {
  if (requirement.multiple > 1 || requirement.least > 0) plan_.requirements.push_back(requirement);
}

void KernelBuilder::parameter(std::string_view type, std::string_view name, Argument argument) {
  parameters_.push_back(fmt::format("{} {}", type, full_name(name)));
  pass(name, std::holds_alternative<TensorMapArgument>(argument) ? "&" : "");
  launch_.spec.parameters.push_back(full_name(name));
  launch_.arguments.push_back(std::move(argument));
}

void KernelBuilder::pass(std::string_view name, std::string_view prefix) {
  structs_.back().push_back(in_array_ ? full_name(name)
                                      : fmt::format(".{} = {}{}", name, prefix, full_name(name)));
}

Plan KernelBuilder::finish(const Geometry& geometry) && {
  std::vector<std::string> structs;
  for (const auto& members : structs_) {
    if (!members.empty())
      structs.push_back(fmt::format("{{{}}}", fmt::join(members, ",\n       ")));
  }
  launch_.entry = "maskforge_" + name_;
  launch_.grid = geometry.grid;
  launch_.threads = geometry.threads;
  launch_.shared_bytes = geometry.shared_bytes;
  launch_.chained = geometry.chained;
  launch_.source = fmt::format(
      "#include \"{header}\"\n"
      "using namespace kernels;\n\n"
      "constexpr {type} make_config() {{\n  {type} c{{}};\n{fields}  return c;\n}}\n"
      "constexpr {type} kConfig = make_config();\n{globals}\n"
      "extern \"C\" __global__ void __launch_bounds__({threads}, {ctas}){cluster} {entry}(\n"
      "    {parameters}) {{\n"
      "  kernels::{name}<kConfig>(\n      {structs});\n}}\n",
      fmt::arg("header", header_of(name_)), fmt::arg("name", name_), fmt::arg("type", config_type_),
      fmt::arg("fields", fields_), fmt::arg("globals", globals_),
      fmt::arg("threads", geometry.threads), fmt::arg("ctas", geometry.ctas_per_sm),
      fmt::arg("cluster", geometry.cluster * geometry.cluster_y > 1
                              ? fmt::format(" __cluster_dims__({}, {}, 1)", geometry.cluster,
                                            geometry.cluster_y)
                              : ""),
      fmt::arg("entry", launch_.entry), fmt::arg("parameters", fmt::join(parameters_, ",\n    ")),
      fmt::arg("structs", fmt::join(structs, ",\n      ")));
  plan_.launches.emplace_back(std::move(launch_));
  return std::move(plan_);
}

Plan with_reset(Plan plan) {
  KernelBuilder kernel(std::move(plan), "reset", Binding::live);
  kernel.set_config("ResetConfig");
  kernel.field("counters", kernels::kWarpSize);
  kernel.workspace("workspace", kernels::kCounterBytes);
  return std::move(kernel).finish({.threads = kernels::kWarpSize});
}

}  // namespace maskforge
