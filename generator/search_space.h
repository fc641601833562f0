#pragma once

#include "generator/config.h"

namespace maskforge {

// Builds a family's configs one knob at a time.
class SearchSpace {
 public:
  explicit SearchSpace(Config base) : configs_{std::move(base)} {}

  // Each config so far, with each of the values that `values_for` gives it.
  template <class ValuesFor>
  SearchSpace& vary(const std::string& knob, ValuesFor values_for) {
    std::vector<Config> longer;
    for (const Config& config : configs_) {
      for (const auto& value : values_for(config))
        longer.push_back(Config(config).set(knob, value));
    }
    configs_ = std::move(longer);
    return *this;
  }

  template <class Value>
  SearchSpace& vary(const std::string& knob, std::initializer_list<Value> values) {
    return vary(knob, [&](const Config& /*so_far*/) { return values; });
  }

  const std::vector<Config>& configs() const { return configs_; }

 private:
  std::vector<Config> configs_;
};

}  // namespace maskforge
