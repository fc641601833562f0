// Which candidates to try. This is pure: equal results lead to equal rounds, so a search that was
// interrupted takes the same path again, and finds its earlier trials on the way.
#pragma once

#include <set>

#include "generator/family.h"

namespace maskforge {

enum class Effort { quick, normal, exhaustive };
constexpr std::string_view noun_of(Effort /*any*/) { return "effort"; }

// Those of all families. Refuses a problem that none of them takes.
std::vector<Candidate> required_candidates(const Problem& problem, const Target& target);

// The first round spreads over the best estimates. Each later one tries the nearest neighbours of
// the leaders, for as long as that pays.
class Search {
 public:
  // `candidates` come best guess first. `seeds` won similar problems, and go first if they fit.
  Search(std::span<const Candidate> candidates, std::vector<Config> seeds, Effort effort);
  // One round, of each layout's best guess and the first few of a like problem's `ranking`.
  static Search following(std::span<const Candidate> candidates, std::vector<Config> ranking);
  bool is_following() const { return following_; }

  // Empty when the search is over. Every config must be recorded before the next call.
  std::vector<Config> next_round();
  // No time means that the config failed.
  void record(const Config& config, std::optional<double> time_us);

  // The configs of a layout that worked, fastest first.
  std::vector<Config> ranking(Layout layout) const;
  std::optional<double> best_us(Layout layout) const;
  // Whether a layout may be what a layer ends up using.
  bool is_contender(Layout layout) const;

 private:
  std::size_t broad_layouts() const;
  // Whether it is at least that many steps from every config of this round.
  bool is_new(const Config& config, int apart) const;
  void take(const Config& config);
  void take_best_guesses();
  void follow();
  void first_round();
  void take_each_value(const std::set<Layout>& layouts);
  void take_small_families();
  void take_neighbours(const Config& leader, int count);
  void refine();

  std::span<const Candidate> candidates_;
  std::vector<Config> seeds_;
  Effort effort_;
  bool following_ = false;
  std::set<Layout> layouts_;
  std::set<Config> taken_;
  std::set<Config> recorded_;
  std::multimap<double, Config> timed_;
  std::vector<Config> round_;
  int rounds_ = 0;
  int idle_rounds_ = 0;
  double last_score_ = 0;
};

}  // namespace maskforge
