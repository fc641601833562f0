// Which tokens are an expert's. `ends` has the end of each one's run, and is valid if it never
// falls and lies within the batch. If not, all runs are empty, and all outputs NaN.
#pragma once

#include "templates/common/element.cuh"

namespace kernels {

// Neighbouring tokens of one expert.
struct ExpertTokens {
  u32 expert;
  u32 first;
  u32 end;

  INLINE bool empty() const { return first == end; }
};

// A whole warp makes every call, and keeps a register for every 32 experts. The kernel before may
// write `ends`, so this comes after wait_for_previous_kernel().
template <int Experts>
class ExpertRuns {
 public:
  INLINE ExpertRuns(const void* ends, i64 batch) {
    UNROLL
    for (int i = 0; i < kPerLane; ++i) {
      // Volatile, or the assembler would take it for constant and move it across the wait.
      bounds_[i + 1] =
          static_cast<const volatile u32*>(ends)[min(lane_id() * kPerLane + i, Experts - 1)];
    }
    const u32 below = __shfl_up_sync(kAllLanes, bounds_[kPerLane], 1);
    bounds_[0] = lane_id() == 0 ? 0 : below;
    // A negative end is read as one past any batch.
    bool valid = bounds_[kPerLane] <= batch;
    UNROLL
    for (int i = 0; i < kPerLane; ++i) valid &= bounds_[i] <= bounds_[i + 1];
    valid_ = __all_sync(kAllLanes, valid) != 0;
    UNROLL
    for (u32& bound : bounds_) bound = valid_ ? bound : 0;
  }

  // What an output is that no token adds to.
  INLINE float empty_sum() const { return valid_ ? 0 : __uint_as_float(0x7fc00000); }

  // Each lane may ask for another expert.
  INLINE ExpertTokens run(u32 expert) const {
    ExpertTokens found{expert, 0, 0};
    UNROLL
    for (int i = 0; i <= kPerLane; ++i) {
      const u32 bound = from_lane(bounds_[i], expert / kPerLane);
      if (expert % kPerLane == i) found.first = bound;
      if (expert % kPerLane + 1 == i) found.end = bound;
    }
    return found;
  }

  // Where the last run ends.
  INLINE u32 end() const { return from_lane(bounds_[kPerLane], kWarpSize - 1); }

  // How many tiles there are, if each run is cut into tiles of `Tokens`.
  template <int Tokens>
  INLINE u32 tiles() const {
    return from_lane(sum_so_far(own_tiles<Tokens>()), kWarpSize - 1);
  }

  // The n-th of them, in the order of the tokens. Past the last it is empty, and of expert 0.
  template <int Tokens>
  INLINE ExpertTokens tile(u32 n) const {
    const u32 own = own_tiles<Tokens>();
    u32 left = n - (sum_so_far(own) - own);  // wraps round where the tile is a lower lane's
    const u32 owner = __ballot_sync(kAllLanes, left < own);
    ExpertTokens found{};
    UNROLL
    for (int i = 0; i < kPerLane; ++i) {
      if (left < tiles_of<Tokens>(i)) {
        const u32 first = bounds_[i] + left * Tokens;
        found = {u32(lane_id() * kPerLane + i), first, min(first + Tokens, bounds_[i + 1])};
      }
      left -= tiles_of<Tokens>(i);
    }
    // Without an owner, no lane has found anything.
    const int lane = __ffs(owner) - 1;
    return {from_lane(found.expert, lane), from_lane(found.first, lane),
            from_lane(found.end, lane)};
  }

 private:
  static constexpr int kPerLane = (Experts + kWarpSize - 1) / kWarpSize;

  // Lane i gets the sum of the values of lanes 0 to i.
  static INLINE u32 sum_so_far(u32 value) {
    UNROLL
    for (int distance = 1; distance < kWarpSize; distance *= 2) {
      const u32 below = __shfl_up_sync(kAllLanes, value, distance);
      if (lane_id() >= distance) value += below;
    }
    return value;
  }

  template <int Tokens>
  INLINE u32 tiles_of(int i) const {
    return (bounds_[i + 1] - bounds_[i] + Tokens - 1) / Tokens;
  }

  template <int Tokens>
  INLINE u32 own_tiles() const {
    u32 count = 0;
    UNROLL
    for (int i = 0; i < kPerLane; ++i) count += tiles_of<Tokens>(i);
    return count;
  }

  u32 bounds_[kPerLane + 1];  // of this lane's experts, which are neighbours
  bool valid_;
};

}  // namespace kernels
