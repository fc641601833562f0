#include "generator/panel/turns.h"

#include <algorithm>

namespace maskforge {
namespace {

struct Placed {
  const PanelStep* step;
  i64 token_tile;
  i64 begin;
  i64 end;
};

std::vector<Placed> place_in_ring(std::span<const PanelJob> jobs, std::span<const Assignment> list) {
  std::vector<Placed> placed;
  i64 offset = 0;
  for (const Assignment& assignment : list) {
    for (const PanelStep& step : jobs[assignment.job].steps) {
      const i64 bytes = round_up(step.bytes, kernels::kRingAlignment);
      if (offset + bytes > kernels::kRingBytes) offset = 0;
      placed.push_back({&step, assignment.token_tile, offset, offset + bytes});
      offset += bytes;
    }
  }
  return placed;
}

// How far back the last step lies that used the same bytes. A long batch repeats the list, so its
// end comes before its beginning.
int distance_to_last_use(std::span<const Placed> placed, i64 index) {
  const i64 count = std::ssize(placed);
  int distance = 1;
  for (; distance < kernels::kMaxTurnDistance; ++distance) {
    const Placed& earlier = placed[((index - distance) % count + count) % count];
    if (earlier.begin < placed[index].end && placed[index].begin < earlier.end) break;
  }
  return distance;
}

}  // namespace

PanelTurns place_turns(std::span<const PanelJob> jobs,
                       std::span<const std::vector<Assignment>> lists, int cluster) {
  PanelTurns tables;
  std::vector<std::vector<Placed>> workers;
  for (const std::vector<Assignment>& list : lists) {
    workers.push_back(place_in_ring(jobs, list));
    tables.per_cta = std::max(tables.per_cta, std::ssize(workers.back()) + 1);
  }
  for (const std::vector<Placed>& placed : workers) {
    for (int rank = 0; rank < cluster; ++rank) {
      tables.counts.push_back(placed.size());
      for (i64 i = 0; i < tables.per_cta; ++i) {
        const kernels::Turn turn =
            i < std::ssize(placed)
                ? kernels::Turn::of(placed[i].step->starts[rank], placed[i].token_tile,
                                    placed[i].begin, distance_to_last_use(placed, i))
                : kernels::Turn::end();
        tables.turns.insert(tables.turns.end(), {turn.step, turn.word});
      }
    }
  }
  return tables;
}

}  // namespace maskforge
