#pragma once

#include "generator/config.h"

namespace maskforge {

// Builds a family's configs one knob at a time.
class SearchSpace {
 public:
  explicit SearchSpace(Config base) : configs_{std::move(base)} {}

  // Each config so far, with each of the values. They are a range, or a function of that config.
  template <class Values = std::initializer_list<int>>
  SearchSpace& vary(const std::string& knob, const Values& values) {
    if constexpr (std::invocable<Values, Config>) {
      std::vector<Config> longer;
      for (const Config& config : configs_) {
        for (const auto& value : values(config)) longer.push_back(Config(config).set(knob, value));
      }
      configs_ = std::move(longer);
      return *this;
    } else {
      return vary(knob, [&](const Config& /*so_far*/) { return values; });
    }
  }

  // Each config so far without the knob, and with it at 1. Stored configs stay in a space that
  // gains such a knob.
  SearchSpace& vary_optional(const std::string& knob) {
    for (Config& config : vary(knob, {0, 1}).configs_) {
      if (config.number(knob) == 0) config.knobs.erase(knob);
    }
    return *this;
  }

  template <class Value>
  SearchSpace& set(const std::string& knob, Value value) {
    return vary(knob, std::array{value});
  }

  const std::vector<Config>& configs() const { return configs_; }

 private:
  std::vector<Config> configs_;
};

}  // namespace maskforge
