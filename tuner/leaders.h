#pragma once

#include <algorithm>

#include "tuner/likeness.h"

namespace maskforge {

// The problems that get a search of their own, which like problems then share.
class Leaders {
 public:
  std::optional<Key> find(const Key& key, const Operation& operation) const {
    const Likeness own(key, operation);
    const auto like = std::ranges::find_if(
        leaders_, [&](const auto& each) { return each.second != key && each.first.is_like(own); });
    return like == leaders_.end() ? std::nullopt : std::optional(like->second);
  }

  void add(const Key& key, const Operation& operation) {
    leaders_.emplace_back(Likeness(key, operation), key);
  }

 private:
  std::vector<std::pair<Likeness, Key>> leaders_;
};

}  // namespace maskforge
