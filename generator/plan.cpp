#include "generator/plan.h"

#include <cstring>
#include <nlohmann/json.hpp>

#include "templates/embedded.h"

// A variant is stored as [index, value].
template <class... Types>
struct nlohmann::adl_serializer<std::variant<Types...>> {
  static void to_json(json& out, const std::variant<Types...>& value) {
    std::visit([&](const auto& held) { out = json::array({value.index(), held}); }, value);
  }

  static void from_json(const json& in, std::variant<Types...>& value) {
    std::size_t index = 0;
    const auto take = [&]<class Type>() {
      if (in.at(0) != index++) return false;
      value = in.at(1).get<Type>();
      return true;
    };
    if (!(take.template operator()<Types>() || ...)) maskforge::fail("a stored plan is damaged");
  }
};

namespace maskforge {

using nlohmann::json;

void to_json(json& /*out*/, WorkspaceArgument /*nothing*/) {}
void from_json(const json& /*in*/, WorkspaceArgument& /*nothing*/) {}

NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Quantity, scalar, factor, divisor, limit, addend)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(BufferArgument, buffer)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(TableArgument, table)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Im2col, lower_corner, upper_corner, steps, windows)

namespace tiled {
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(TensorMapArgument, buffer, element_bytes, sizes, stride_bytes,
                                   box, swizzle_bytes, is_tail, offset_bytes)
}

void to_json(json& out, const TensorMapArgument& map) {
  tiled::to_json(out, map);
  if (map.im2col) out["im2col"] = *map.im2col;
}

void from_json(const json& in, TensorMapArgument& map) {
  tiled::from_json(in, map);
  if (in.contains("im2col")) map.im2col = in.at("im2col").get<Im2col>();
}

NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(KernelLaunch, entry, grid, threads, shared_bytes, arguments,
                                   chained)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(GemmLaunch::Operand, buffer, stride)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(GemmLaunch, dtype, activation, m, n, k, a, b, bias, c, d, tf32,
                                   rank)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Requirement, of_buffer, slot, multiple, least)

Bytes encode_plan(const Plan& plan, const std::string& weight_format) {
  json tables = json::array();
  for (const std::vector<u32>& table : plan.tables) {
    const ByteView bytes = bytes_of(table);
    tables.push_back(json::binary({bytes.begin(), bytes.end()}));
  }
  return json::to_cbor({{"version", kPlanVersion},
                        {"weight_format", weight_format},
                        {"config", plan.config.to_json()},
                        {"tables", std::move(tables)},
                        {"workspace_bytes", plan.workspace_bytes},
                        {"requirements", plan.requirements},
                        {"launches", plan.launches},
                        {"growing_workspace", plan.growing_workspace}});
}

Plan decode_plan(ByteView bytes) {
  try {
    const json stored = json::from_cbor(bytes.begin(), bytes.end());
    Plan plan;
    plan.config = Config::from_json(stored.at("config").get<std::string>());
    for (const json& table : stored.at("tables")) {
      const Bytes& words = table.get_binary();
      auto& copy = plan.tables.emplace_back(words.size() / sizeof(u32));
      if (!copy.empty()) std::memcpy(copy.data(), words.data(), copy.size() * sizeof(u32));
    }
    stored.at("workspace_bytes").get_to(plan.workspace_bytes);
    stored.at("requirements").get_to(plan.requirements);
    stored.at("launches").get_to(plan.launches);
    stored.at("growing_workspace").get_to(plan.growing_workspace);
    return plan;
  } catch (const json::exception& error) {
    fail("a stored plan is damaged: {}", error.what());
  }
}

bool run_alike(const Plan& a, const Plan& b) {
  const auto outline = [](const Plan& plan) {
    json all{plan.tables.size(), plan.workspace_bytes, plan.requirements, plan.launches,
             plan.growing_workspace};
    for (const KernelLaunch* kernel : plan.kernels()) all.push_back(kernel->source);
    return all;
  };
  return a.config == b.config && outline(a) == outline(b);
}

const std::string& generator_version() {
  static const std::string kVersion =
      fmt::format("{}-{}-{}", kPlanVersion, templates_hash(), generator_hash());
  return kVersion;
}

}  // namespace maskforge
