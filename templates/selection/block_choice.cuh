// A warp makes one list. It finds the lowest score that is kept bit by bit, and sorts nothing.
#pragma once

#include "templates/ptx/math.cuh"
#include "templates/ptx/warp.cuh"
#include "templates/selection/operands.cuh"

namespace kernels {

struct ChoiceOperands {
  void* counts;
  void* indices;
  i64 list_pitch;
  i64 list_rows;
  i64 scale_bits;
  i64 count;
  i64 share_bits;
  i64 local;
  i64 first;
  i64 text_start;
};

// A row's scores, of which a lane only ever touches its own. Those of forced blocks become minus
// infinity, once they have been taken off what the row needs.
class RowChoice {
 public:
  INLINE RowChoice(float* scores, const RowColumns& columns, const ChoiceOperands& rule)
      : scores_(scores), columns_(columns), by_share_(rule.share_bits != 0) {
    const auto scale = float(__longlong_as_double(rule.scale_bits));
    for_each([&](int /*col*/, float& score) {
      score = fmaxf(fminf(score * scale, kLargestScore), -kLargestScore);
      top_ = fmaxf(top_, score);
    });
    top_ = largest_of_warp(top_);
    Tally all;
    Tally forced;
    for_each([&](int col, float& score) {
      add(all, score, true);
      add(forced, score, columns_.forces(col));
      if (columns_.forces(col)) score = -infinity();
    });
    all = of_warp(all);
    forced = of_warp(forced);
    const auto share = float(__longlong_as_double(rule.share_bits));
    needed_ = {min(int(rule.count), all.count) - forced.count,
               by_share_ ? share * all.weight - forced.weight : infinity()};
  }

  // Returns how many blocks it has listed.
  INLINE int write(int* list) const {
    const float lowest = lowest_kept();
    const Tally above = tally([&](float score) { return score > lowest; });
    const u32 lower_lanes = (1U << lane_id()) - 1;
    int ties = 0;
    int listed = 0;
    for (int first = columns_.begin; first < columns_.end; first += kWarpSize) {
      const int col = first + lane_id();
      const bool exists = col < columns_.end;
      const float score = exists ? scores_[col] : 0;
      const u32 tied = __ballot_sync(kAllLanes, exists && score == lowest);
      const int earlier = ties + __popc(tied & lower_lanes);
      const bool wins_tie =
          score == lowest &&
          !suffices({above.count + earlier, above.weight + float(earlier) * weight_of(lowest)});
      const bool is_kept = exists && (score > lowest || score == -infinity() || wins_tie);
      const u32 kept = __ballot_sync(kAllLanes, is_kept);
      if (is_kept) list[listed + __popc(kept & lower_lanes)] = col;
      ties += __popc(tied);
      listed += __popc(kept);
    }
    return listed;
  }

 private:
  struct Tally {
    int count = 0;
    float weight = 0;
  };

  template <class Visit>
  INLINE void for_each(Visit visit) const {
    for (int col = columns_.begin + lane_id(); col < columns_.end; col += kWarpSize)
      visit(col, scores_[col]);
  }

  INLINE float weight_of(float score) const { return by_share_ ? __expf(score - top_) : 0; }
  INLINE void add(Tally& to, float score, bool counts) const {
    to.count += counts;
    if (by_share_ && counts) to.weight += weight_of(score);
  }
  INLINE Tally of_warp(const Tally& own) const {
    return {__reduce_add_sync(kAllLanes, own.count),
            by_share_ ? team_sum<kWarpSize>(own.weight) : 0};
  }
  template <class Counts>
  INLINE Tally tally(Counts counts) const {
    Tally found;
    for_each([&](int /*col*/, float score) { add(found, score, counts(score)); });
    return of_warp(found);
  }
  INLINE bool suffices(const Tally& kept) const {
    return kept.count >= needed_.count || kept.weight >= needed_.weight;
  }

  // Ranks ascend as their floats do.
  static INLINE float score_of(u32 rank) {
    return __uint_as_float(rank >> 31 != 0 ? rank ^ 1U << 31 : ~rank);
  }

  INLINE float lowest_kept() const {
    if (suffices({})) return infinity();
    u32 rank = 0;
    for (u32 bit = 1U << 31; bit != 0; bit /= 2) {
      const float trial = score_of(rank | bit);
      const Tally found = tally([&](float score) { return score >= trial; });
      if (suffices(found)) rank |= bit;
      if (!by_share_ && found.count == needed_.count) break;
    }
    return score_of(rank);
  }

  float* scores_;
  RowColumns columns_;
  bool by_share_;
  float top_ = -kLargestScore;
  Tally needed_;
};

template <SelectionConfig C>
INLINE void block_choice(const SelectionWorkspace& room, const SelectionSequences& batch,
                         const ChoiceOperands& operands) {
  constexpr SelectionConfig kConfig = C;
  const u32 head = own_job() / u32(operands.list_rows);  // among those of all sequences
  const u32 row = own_job() % u32(operands.list_rows);
  if (head >= batch.sequences * C.heads) return;
  const int sequence = head / C.heads;
  const RowColumns columns =
      kConfig.columns(row, batch.span(sequence, false).length, batch.span(sequence, true).length,
                      {int(operands.local), int(operands.first), int(operands.text_start)});
  int* const list = static_cast<int*>(operands.indices) + own_job() * operands.list_pitch;
  const int listed =
      RowChoice(room.scores(head * room.query_blocks + row), columns, operands).write(list);
  for (int i = listed + lane_id(); i < operands.list_pitch; i += kWarpSize) list[i] = -1;
  if (lane_id() == 0) static_cast<int*>(operands.counts)[own_job()] = listed;
}

}  // namespace kernels
