#include "generator/cuda/linear/panel/entries.h"

#include <algorithm>
#include <limits>

namespace maskforge {
namespace {

// Time is counted in the bytes that an SM could load meanwhile.
constexpr i64 kStoreSlowness = 2;

struct Placed {
  const PanelStep* step;
  i64 token_tile;
  i64 begin;
  i64 end;
  i64 released_at;

  bool overlaps(i64 other_begin, i64 other_end) const {
    return std::max(begin, other_begin) < std::min(end, other_end);
  }
};

// The bytes that are released soonest. For loads alone this goes round and round, but it also lets
// them pass an output that is still being stored.
i64 choose_offset(std::span<const Placed> recent, i64 bytes) {
  std::pair best(std::numeric_limits<i64>::max(), i64{0});  // when they are released, and where
  // The latest steps come first, since they rule most offsets out at once.
  const auto consider = [&](i64 offset) {
    std::pair own(i64{0}, std::min(offset, kernels::kRingBytes - bytes));
    for (std::size_t left = recent.size(); left > 0; --left) {
      const Placed& other = recent[left - 1];
      if (!other.overlaps(own.second, own.second + bytes)) continue;
      own.first = std::max(own.first, other.released_at);
      if (own >= best) return;
    }
    best = std::min(best, own);
  };
  if (!recent.empty()) consider(recent.back().end);
  consider(0);
  consider(kernels::kRingBytes);
  for (const Placed& other : recent) consider(other.end);
  return best.second;
}

std::vector<Placed> place_in_ring(std::span<const PanelJob> jobs,
                                  std::span<const Assignment> list) {
  std::vector<Placed> placed;
  i64 now = 0;
  for (const Assignment& assignment : list) {
    for (const PanelStep& step : jobs[assignment.job].steps) {
      const i64 bytes = round_up(step.bytes, kernels::kRingAlignment);
      const auto recent = std::span(placed).last(
          std::min<std::size_t>(placed.size(), kernels::kMaxWaitDistance - 1));
      const bool output = step.stored_bytes > 0;
      const i64 offset = choose_offset(recent, bytes);
      now += output ? bytes / 2 : bytes;
      placed.push_back({&step, assignment.token_tile, offset, offset + bytes,
                        now + kStoreSlowness * step.stored_bytes});
    }
  }
  return placed;
}

// A long batch repeats the list, so its end comes before its beginning.
u32 wait_mask(std::span<const Placed> placed, i64 index) {
  u32 bits = 0;
  i64 earlier = index;
  for (int back = 0; back < kernels::kMaxWaitDistance - 1; ++back) {
    earlier = (earlier == 0 ? std::ssize(placed) : earlier) - 1;
    bits |= (placed[earlier].overlaps(placed[index].begin, placed[index].end) ? 1U : 0U) << back;
  }
  return bits;
}

}  // namespace

ScheduleTables schedule_tables(std::span<const PanelJob> jobs,
                               std::span<const std::vector<Assignment>> lists, int cluster,
                               i64 capacity) {
  ScheduleTables tables{.per_cta = capacity};
  std::vector<std::vector<Placed>> workers;
  for (const std::vector<Assignment>& list : lists) {
    workers.push_back(place_in_ring(jobs, list));
    tables.per_cta = std::max(tables.per_cta, std::ssize(workers.back()) + 1);
  }
  tables.entries.resize(2 * workers.size() * cluster * tables.per_cta);
  auto word = tables.entries.begin();
  for (const std::vector<Placed>& placed : workers) {
    for (int rank = 0; rank < cluster; ++rank) {
      tables.counts.push_back(std::max<std::size_t>(1, placed.size()));
      for (i64 i = 0; i < tables.per_cta; ++i) {
        const kernels::ScheduleEntry entry =
            i < std::ssize(placed)
                ? kernels::ScheduleEntry::of(placed[i].step->starts[rank], placed[i].token_tile,
                                             placed[i].begin, wait_mask(placed, i))
                : kernels::ScheduleEntry::end();
        *word++ = entry.step;
        *word++ = entry.word;
      }
    }
  }
  return tables;
}

}  // namespace maskforge
