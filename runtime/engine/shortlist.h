#pragma once

#include <map>

#include "generator/family.h"

namespace maskforge {

// The candidates that are left to guess from, best first, as some fail to compile or load.
class Shortlist {
 public:
  explicit Shortlist(std::vector<Candidate> candidates) : candidates_(std::move(candidates)) {}

  std::span<const Candidate> candidates() const { return candidates_; }
  std::optional<Candidate> best(Layout layout) const;
  // The best that runs any valid call.
  std::optional<Candidate> best_universal(Layout layout) const;

  // Takes out a config that failed. Its family's others often fail alike, so after a few they go to
  // the back. Where nothing works, the list is soon empty.
  void strike(const Config& config);

 private:
  std::vector<Candidate> candidates_;
  std::map<std::string, int> strikes_;  // by family
  int total_strikes_ = 0;
};

}  // namespace maskforge
