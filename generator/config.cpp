#include "generator/config.h"

#include <cctype>
#include <nlohmann/json.hpp>

namespace maskforge {

Config& Config::set(const std::string& knob, int value) { return set(knob, std::to_string(value)); }

Config& Config::set(const std::string& knob, std::string value) {
  knobs[knob] = std::move(value);
  return *this;
}

int Config::number(const std::string& knob) const { return std::stoi(word(knob)); }

const std::string& Config::word(const std::string& knob) const {
  const auto found = knobs.find(knob);
  if (found == knobs.end()) fail("the config {} has no '{}'", to_json(), knob);
  return found->second;
}

std::string Config::to_json() const {
  nlohmann::json json{{"family", family}, {"layout", name_of(layout)}};
  for (const auto& [knob, value] : knobs) {
    const bool numeric = std::isdigit(static_cast<unsigned char>(value[0])) != 0;
    json[knob] = numeric ? nlohmann::json::parse(value) : nlohmann::json(value);
  }
  return json.dump();
}

Config Config::from_json(std::string_view json) {
  try {
    auto fields = nlohmann::json::parse(json).get<nlohmann::json::object_t>();
    Config config{fields["family"], parse_name<Layout>(fields["layout"].get<std::string>()), {}};
    fields.erase("family");
    fields.erase("layout");
    for (const auto& [knob, value] : fields) {
      config.set(knob, value.is_string() ? value.get<std::string>() : value.dump());
    }
    return config;
  } catch (const nlohmann::json::exception& error) {
    refuse("bad config {}: {}", excerpt(json), error.what());
  }
}

std::optional<Config> Config::parse(std::string_view json) {
  try {
    return from_json(json);
  } catch (const InputError&) {
    return std::nullopt;
  }
}

int distance(const Config& a, const Config& b) {
  constexpr int kUnrelated = 1000;
  if (a.family != b.family || a.layout != b.layout) return kUnrelated;
  int differences = 0;
  for (const auto& [knob, value] : a.knobs) {
    const auto other = b.knobs.find(knob);
    if (other == b.knobs.end() || other->second != value) ++differences;
  }
  for (const auto& [knob, value] : b.knobs) differences += a.knobs.contains(knob) ? 0 : 1;
  return differences;
}

}  // namespace maskforge
