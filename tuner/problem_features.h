// Which problems can share one search.
#pragma once

#include <algorithm>

#include "cache/records.h"

namespace maskforge {

// All of a problem that decides which configs are fast.
class ProblemFeatures {
 public:
  ProblemFeatures(const Key& key, const Operation& operation);

  // The same but for the masks, whose shapes and blocks are equal and whose counts are close.
  bool is_like(const ProblemFeatures& other) const;

 private:
  struct Counts {
    Shape shape;
    Shape block;
    i64 blocks = 0;
    i64 used_rows = 0;
    i64 used_cols = 0;
    i64 longest_row = 0;
    i64 shared_blocks = 0;  // whose column the row above has too
  };

  static Counts counts_of(const Mask& mask);

  Key key_;  // without its mask
  std::vector<Counts> masks_;
};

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
