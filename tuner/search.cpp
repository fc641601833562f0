#include "tuner/search.h"

#include <cmath>

namespace maskforge {
namespace {

struct Breadth {
  int first;       // configs in the first round, besides seeds and each family's best
  int neighbours;  // in a later round, for the leading layout; others that contend get a third
  int rounds;      // at most
  int patience;    // rounds without a gain that end the search
};

constexpr std::array<Breadth, 3> kBreadths{{{4, 0, 1, 0}, {14, 15, 7, 2}, {450, 60, 12, 3}}};

const Breadth& breadth(Effort effort) { return kBreadths.at(static_cast<std::size_t>(effort)); }

// A family whose best estimate is this far behind is not tried unless the effort is exhaustive.
constexpr double kHopeless = 3;
constexpr double kPlausible = 1.5;
constexpr double kContention = 1.3;
constexpr double kMinGain = 0.005;
// Only so many layouts are searched in breadth, unless the effort is exhaustive.
constexpr std::size_t kBroadLayouts = 2;

}  // namespace

std::vector<Candidate> required_candidates(const Problem& problem, const Target& target) {
  std::vector<Candidate> candidates = all_candidates(problem, target);
  if (!candidates.empty()) return candidates;
  const Operation& operation = *problem.operation;
  refuse("{} has no kernel for {} with {} in blocks of {}", target.arch, operation.name(),
         operation.parameters(), to_string(operation.masks().front().block()));
}

Search::Search(std::span<const Candidate> candidates, std::vector<Config> seeds, Effort effort)
    : candidates_(candidates), seeds_(std::move(seeds)), effort_(effort) {
  for (const Candidate& candidate : candidates) layouts_.insert(candidate.config.layout);
}

Search Search::following(std::span<const Candidate> candidates, std::vector<Config> ranking) {
  Search search(candidates, std::move(ranking), Effort::quick);
  search.following_ = true;
  return search;
}

std::size_t Search::broad_layouts() const {
  return effort_ == Effort::exhaustive ? layouts_.size() : kBroadLayouts;
}

void Search::take(const Config& config) {
  if (taken_.insert(config).second) round_.push_back(config);
}

bool Search::is_new(const Config& config, int apart) const {
  return std::ranges::all_of(round_,
                             [&](const Config& other) { return distance(config, other) >= apart; });
}

void Search::take_best_guesses() {
  std::set<Layout> seen;
  for (const Candidate& candidate : candidates_) {
    if (seen.insert(candidate.config.layout).second) take(candidate.config);
  }
}

// The best three, and three more that are not just variants of those.
void Search::follow() {
  constexpr int kEach = 3;
  std::map<Layout, int> counts;
  for (const Config& config : seeds_) {
    int& count = counts[config.layout];
    const bool wanted = count < kEach || (count < 2 * kEach && is_new(config, 2));
    if (!wanted || !is_candidate(candidates_, config)) continue;
    take(config);
    ++count;
  }
  take_best_guesses();
}

void Search::first_round() {
  take_best_guesses();
  std::map<Layout, double> best_estimate;
  for (const Candidate& candidate : candidates_)
    best_estimate.emplace(candidate.config.layout, candidate.estimate_us);
  for (const Config& seed : seeds_) {
    if (is_candidate(candidates_, seed)) take(seed);
  }
  // Estimates are least to be trusted between families, so each that has a chance gets a few tries.
  const int tries = 1 + breadth(effort_).first / 8;
  std::set<Layout> broad;
  for (const Candidate& candidate : candidates_) {
    if (broad.size() == broad_layouts()) break;
    if (candidate.config.layout != Layout::dense) broad.insert(candidate.config.layout);
  }
  std::map<std::pair<std::string, Layout>, int> tried;
  for (const auto& [config, estimate_us, universal, limits] : candidates_) {
    const bool remote = estimate_us > kHopeless * candidates_.front().estimate_us;
    int& count = tried[{config.family, config.layout}];
    const bool brief = config.layout == Layout::dense ? remote : !broad.contains(config.layout);
    if (count >= (brief ? 1 : tries)) continue;
    if (effort_ != Effort::exhaustive &&
        estimate_us > (brief ? kPlausible : kHopeless) * best_estimate[config.layout])
      continue;
    if (taken_.contains(config) || is_new(config, 2)) {
      take(config);
      ++count;
    }
  }
  if (effort_ != Effort::quick) {
    take_each_value(broad);
    take_small_families();
  }
  const std::size_t enough = round_.size() + breadth(effort_).first;
  const double limit =
      effort_ == Effort::exhaustive ? HUGE_VAL : kPlausible * candidates_.front().estimate_us;
  for (const int apart : {3, 1}) {
    for (const Candidate& candidate : candidates_) {
      if (round_.size() >= enough || candidate.estimate_us > limit) break;
      if (is_new(candidate.config, apart)) take(candidate.config);
    }
  }
}

// For every value of every knob, the best estimate that has it, so that no hill is missed because
// the cost model ranks it a little lower.
void Search::take_each_value(const std::set<Layout>& layouts) {
  std::set<std::tuple<std::string, std::string, std::string>> seen;
  double limit = HUGE_VAL;
  for (const auto& [config, estimate_us, universal, limits] : candidates_) {
    if (!layouts.contains(config.layout)) continue;
    limit = std::min(limit, kPlausible * estimate_us);
    if (estimate_us > limit) break;
    for (const auto& [knob, value] : config.knobs) {
      if (seen.emplace(config.family, knob, value).second) take(config);
    }
  }
}

// Such as a library's few algorithms, of which the estimates know nothing.
void Search::take_small_families() {
  constexpr int kSmall = 6;
  std::map<std::string, int> sizes;
  for (const Candidate& candidate : candidates_) ++sizes[candidate.config.family];
  for (const Candidate& candidate : candidates_) {
    if (sizes[candidate.config.family] <= kSmall) take(candidate.config);
  }
}

void Search::take_neighbours(const Config& leader, int count) {
  constexpr int kFarthest = 3;
  std::array<std::vector<const Config*>, kFarthest + 1> by_distance;
  for (const Candidate& candidate : candidates_) {
    const int steps = distance(leader, candidate.config);
    if (steps <= kFarthest && !taken_.contains(candidate.config)) {
      by_distance.at(steps).push_back(&candidate.config);
    }
  }
  for (const auto& ring : by_distance) {
    for (const Config* config : ring) {
      if (count-- <= 0) return;
      take(*config);
    }
  }
}

void Search::refine() {
  std::set<Layout> seen;
  for (const auto& [time, fastest] : timed_) {
    const Layout layout = fastest.layout;
    if (!seen.insert(layout).second || !is_contender(layout)) continue;
    const bool in_breadth = effort_ == Effort::exhaustive || seen.size() == 1;
    if (seen.size() > broad_layouts() && rounds_ > 1) break;
    const int count = breadth(effort_).neighbours / (in_breadth ? 1 : 3);
    const std::vector<Config> leaders = ranking(layout);
    take_neighbours(leaders.front(), count - count / 3);
    // The best config that is not just a variant of the leader may be on a better hill.
    const auto rival = std::ranges::find_if(
        leaders, [&](const Config& config) { return distance(config, leaders.front()) > 2; });
    take_neighbours(rival == leaders.end() ? leaders.front() : *rival, count / 3);
  }
}

std::vector<Config> Search::next_round() {
  double score = 0;
  for (const Layout layout : layouts_) score += std::log(best_us(layout).value_or(1));
  idle_rounds_ = rounds_ > 1 && score > last_score_ - kMinGain ? idle_rounds_ + 1 : 0;
  last_score_ = score;

  if (rounds_ == 0 && following_) {
    follow();
  } else if (rounds_ == 0) {
    first_round();
  } else if (rounds_ < breadth(effort_).rounds && idle_rounds_ < breadth(effort_).patience) {
    refine();
  }
  // Whatever the effort, a layout in which nothing has worked yet gets more tries.
  for (const Layout layout : layouts_) {
    int tries = rounds_ > 0 && !best_us(layout) ? 4 : 0;
    for (auto next = candidates_.begin(); tries > 0 && next != candidates_.end(); ++next) {
      const bool due = next->universal || tries > 2;
      if (due && next->config.layout == layout && !taken_.contains(next->config)) {
        take(next->config);
        --tries;
      }
    }
  }
  ++rounds_;
  constexpr int kLastRound = 16;
  return rounds_ > kLastRound ? std::vector<Config>() : std::exchange(round_, {});
}

void Search::record(const Config& config, std::optional<double> time_us) {
  if (time_us && recorded_.insert(config).second) timed_.emplace(*time_us, config);
}

std::vector<Config> Search::ranking(Layout layout) const {
  std::vector<Config> found;
  for (const auto& [time, config] : timed_) {
    if (config.layout == layout) found.push_back(config);
  }
  return found;
}

std::optional<double> Search::best_us(Layout layout) const {
  for (const auto& [time, config] : timed_) {
    if (config.layout == layout) return time;
  }
  return std::nullopt;
}

// A compact layer cannot take the dense layout, so the others need only contend with each other.
bool Search::is_contender(Layout layout) const {
  const std::optional<double> own = best_us(layout);
  return own && std::ranges::all_of(layouts_, [&](Layout other) {
           return other == Layout::dense || *own <= kContention * best_us(other).value_or(*own);
         });
}

}  // namespace maskforge
