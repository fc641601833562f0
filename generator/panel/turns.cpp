#include "generator/panel/turns.h"

#include <algorithm>

namespace maskforge {
namespace {

// Time is counted in the bytes that an SM could load meanwhile.
constexpr i64 kStoreSlowness = 2;

struct Placed {
  const PanelStep* step;
  i64 token_tile;
  i64 begin;
  i64 end;
  i64 freed_at;

  bool overlaps(i64 other_begin, i64 other_end) const {
    return begin < other_end && other_begin < end;
  }
};

// The room that is free soonest. For loads alone this goes round and round, but it also lets them
// pass an output that is still being stored.
i64 choose_offset(std::span<const Placed> recent, i64 bytes) {
  std::vector<i64> offsets{0, kernels::kRingBytes - bytes};
  for (const Placed& other : recent)
    offsets.push_back(std::min(other.end, kernels::kRingBytes - bytes));
  return std::ranges::min(offsets, {}, [&](i64 offset) {
    i64 free_at = 0;
    for (const Placed& other : recent) {
      if (other.overlaps(offset, offset + bytes)) free_at = std::max(free_at, other.freed_at);
    }
    return std::pair(free_at, offset);
  });
}

std::vector<Placed> place_in_ring(std::span<const PanelJob> jobs,
                                  std::span<const Assignment> list) {
  std::vector<Placed> placed;
  i64 now = 0;
  for (const Assignment& assignment : list) {
    for (const PanelStep& step : jobs[assignment.job].steps) {
      const i64 bytes = round_up(step.bytes, kernels::kRingAlignment);
      const auto recent = std::span(placed).last(
          std::min<std::size_t>(placed.size(), kernels::kMaxTurnDistance - 1));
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
u32 obstacles(std::span<const Placed> placed, i64 index) {
  const i64 count = std::ssize(placed);
  u32 bits = 0;
  for (int back = 1; back < kernels::kMaxTurnDistance; ++back) {
    const Placed& earlier = placed[((index - back) % count + count) % count];
    if (earlier.overlaps(placed[index].begin, placed[index].end)) bits |= 1U << (back - 1);
  }
  return bits;
}

}  // namespace

PanelTurns place_turns(std::span<const PanelJob> jobs,
                       std::span<const std::vector<Assignment>> lists, int cluster, i64 room) {
  PanelTurns tables{.per_cta = room};
  std::vector<std::vector<Placed>> workers;
  for (const std::vector<Assignment>& list : lists) {
    workers.push_back(place_in_ring(jobs, list));
    tables.per_cta = std::max(tables.per_cta, std::ssize(workers.back()) + 1);
  }
  tables.turns.resize(2 * workers.size() * cluster * tables.per_cta);
  auto word = tables.turns.begin();
  for (const std::vector<Placed>& placed : workers) {
    for (int rank = 0; rank < cluster; ++rank) {
      tables.counts.push_back(std::max<std::size_t>(1, placed.size()));
      for (i64 i = 0; i < tables.per_cta; ++i) {
        const kernels::Turn turn =
            i < std::ssize(placed)
                ? kernels::Turn::of(placed[i].step->starts[rank], placed[i].token_tile,
                                    placed[i].begin, obstacles(placed, i))
                : kernels::Turn::end();
        *word++ = turn.step;
        *word++ = turn.word;
      }
    }
  }
  return tables;
}

}  // namespace maskforge
