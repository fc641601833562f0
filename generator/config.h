#pragma once

#include <map>
#include <optional>

#include "base/names.h"
#include "problem/weights/layout.h"

namespace maskforge {

// One point of a family's search space. With the problem and the target it decides the plan.
struct Config {
  std::string family;
  Layout layout = Layout::bsr;
  std::map<std::string, std::string> knobs;  // whole numbers or words

  Config& set(const std::string& knob, int value);
  Config& set(const std::string& knob, std::string value);
  int number(const std::string& knob) const;
  int number_or_zero(const std::string& knob) const {
    return knobs.contains(knob) ? number(knob) : 0;
  }
  const std::string& word(const std::string& knob) const;
  // The enumerator that the word spells.
  template <class Enum>
  Enum choice(const std::string& knob) const {
    constexpr auto kWords = spellings_of<Enum>();
    const auto found = std::ranges::find(kWords, word(knob));
    if (found == kWords.end()) fail("the config {} has an unknown {}", to_json(), knob);
    return static_cast<Enum>(found - kWords.begin());
  }

  // Those of a chained operation have this knob. With 0, the launches are plain whatever the call
  // says.
  static constexpr const char* kChain = "chain";
  bool chains() const { return !knobs.contains(kChain) || number(kChain) != 0; }

  // Canonical: equal configs give equal text.
  std::string to_json() const;
  static Config from_json(std::string_view json);
  // For stored text, which may be damaged.
  static std::optional<Config> parse(std::string_view json);

  auto operator<=>(const Config&) const = default;
};

// How many knobs differ. Configs of different families or layouts are farther apart than any two
// of one.
int distance(const Config& a, const Config& b);

}  // namespace maskforge
