#pragma once

#include <algorithm>

#include "tuner/problem_features.h"

namespace maskforge {

// The problems that get a search of their own, which like problems then share.
class Leaders {
 public:
  std::optional<Key> find(const Key& key, const Operation& operation) const {
    const ProblemFeatures own(key, operation);
    const auto like = std::ranges::find_if(
        leaders_, [&](const auto& each) { return each.second != key && each.first.is_like(own); });
    return like == leaders_.end() ? std::nullopt : std::optional(like->second);
  }

  void add(const Key& key, const Operation& operation) {
    leaders_.emplace_back(ProblemFeatures(key, operation), key);
  }

 private:
  std::vector<std::pair<ProblemFeatures, Key>> leaders_;
};

}  // namespace maskforge
