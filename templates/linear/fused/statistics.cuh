// Both ends of a deferred norm; see problem/ops/linear.h. The product that writes a row leaves its
// statistics, and the one that reads it sums them up to the token's scale.
#pragma once

#include "templates/common/epilogue.cuh"
#include "templates/linear/fused/run.cuh"
#include "templates/ptx/global.cuh"
#include "templates/ptx/grid.cuh"

namespace kernels {

INLINE int statistics_groups(i64 length) {
  return static_cast<int>((length + kStatisticsGroup - 1) / kStatisticsGroup);
}

// Of a row's group that begins here.
INLINE int group_length(i64 length, int first) {
  return min(kStatisticsGroup, static_cast<int>(length) - first);
}

struct NextNormOperands {
  const void* weight;
  void* weighted;
  void* statistics;
  i64 length;

  template <Element E, bool Aligned = true>
  INLINE Run<E, Aligned> load_weights(u32 first) const {
    return Run<E, Aligned>::load(weight, first, first < length ? length - first : 0);
  }

  // Whole warps call this, each lane for a run of Y. Two neighbours have the runs of one group.
  template <Norm Kind, Element E, bool Aligned, class Values>
  INLINE void leave(i64 token, u32 first, const Values& y, const Run<E, Aligned>& weights,
                    bool is_present) const {
    static_assert(kStatisticsGroup == 2 * kRun);
    const int count = Aligned ? kRun : static_cast<int>(length - first);
    const auto over_group = [&](auto term) {
      float own = 0;
      UNROLL
      for (int i = 0; i < kRun; ++i) own += i < count ? term(y[i]) : 0;
      return team_sum<2>(own);
    };
    float sum = 0;
    float mean = 0;
    if constexpr (Kind == Norm::layer) {
      sum = over_group([](float value) { return value; });
      mean = sum /
             (Aligned ? kStatisticsGroup : group_length(length, first - first % kStatisticsGroup));
    }
    const float squares = over_group([&](float value) { return (value - mean) * (value - mean); });
    float products[kRun];
    UNROLL
    for (int i = 0; i < kRun; ++i) products[i] = y[i] * weights[i];
    if (!is_present) return;
    Run<E, Aligned>::store(static_cast<Stored<E>*>(weighted) + token * length + first, products,
                           count);
    if (threadIdx.x % 2 != 0) return;
    const int groups = statistics_groups(length);
    float* const to = static_cast<float*>(statistics) + token * (groups * statistics_lines(Kind)) +
                      first / kStatisticsGroup;
    to[0] = squares;
    if constexpr (Kind == Norm::layer) to[groups] = sum;
  }
};

struct DeferredOperands {
  const void* statistics;
  i64 length;
  i64 epsilon_bits;
  // Unless the product sums the statistics itself: each token's factor, and from the next multiple
  // of four on, each one's shift.
  void* scales;

  static INLINE i64 shifts_offset(i64 batch) { return (batch + 3) / 4 * 4; }

  // A token past the batch gets the last one's.
  template <Norm Kind>
  INLINE TokenScale load(i64 token, i64 batch) const {
    if constexpr (Kind == Norm::none) return {};
    const float* const own = static_cast<const float*>(scales) + min(token, batch - 1);
    return {own[0], Kind == Norm::layer ? own[shifts_offset(batch)] : 0};
  }

  // Whole warps call this, and `Team` neighbours share a token. Each loads `Size` floats at a time.
  template <Norm Kind, int Team, int Size>
  INLINE TokenScale sum_up(i64 token, bool is_present) const {
    const int groups = statistics_groups(length);
    const float* const row =
        static_cast<const float*>(statistics) + token * (groups * statistics_lines(Kind));
    const auto total = [&](int line, auto term) {
      return sum_of<Team, Size>(row + line * groups, is_present ? groups : 0, term);
    };
    const auto plain = [](float value, int /*group*/) { return value; };
    float squares = total(0, plain);
    float mean = 0;
    if constexpr (Kind == Norm::layer) {
      mean = total(1, plain) / length;
      squares += total(1, [&](float sum, int group) {
        const int count = group_length(length, group * kStatisticsGroup);
        const float apart = sum - count * mean;
        return __fdividef(apart * apart, count);
      });
    }
    const float factor = inverse_deviation(squares, length, epsilon_bits);
    return {factor, -mean * factor};
  }

 private:
  template <int Team, int Size, class Term>
  static INLINE float sum_of(const float* values, int count, Term term) {
    constexpr int kAtOnce = 8;
    float own = 0;
#pragma unroll 1
    for (int first = threadIdx.x % Team * Size; first < count; first += kAtOnce * Team * Size) {
      const auto index = [&](int i) { return first + i / Size * Team * Size + i % Size; };
      Words<4 * Size> words[kAtOnce];
      UNROLL
      for (int i = 0; i < kAtOnce; ++i)
        load_words(words[i], values + index(i * Size), index(i * Size) < count);
      UNROLL
      for (int i = 0; i < kAtOnce * Size; ++i) {
        if (index(i) < count) own += term(__uint_as_float(words[i / Size].at[i % Size]), index(i));
      }
    }
    return team_sum<Team>(own);
  }
};

// The scales of a CTA's tokens, where its first `Threads` threads sum the statistics themselves.
// They do so while the first weights are under way, and hold the results until shared memory is
// free.
template <Norm Kind, int Threads, int Tokens>
class HeldScale {
 public:
  INLINE void sum_up(const DeferredOperands& deferred, i64 first_token, i64 batch) {
    static_assert(Threads >= Tokens, "a team for each token");
    wait_for_previous_kernel();
    scale_ = deferred.sum_up<Kind, team(), 4>(first_token + token(),
                                              token() < Tokens && first_token + token() < batch);
  }

  INLINE void put(float* scales) const {
    if (threadIdx.x % team() != 0 || token() >= Tokens) return;
    scales[token()] = scale_.factor;
    if constexpr (Kind == Norm::layer) scales[Tokens + token()] = scale_.shift;
  }

  // From a line of factors, and one of shifts.
  static INLINE TokenScale get(const float* scales, int own) {
    if constexpr (Kind == Norm::none) return {};
    return {scales[own], Kind == Norm::layer ? scales[Tokens + own] : 0};
  }

 private:
  static constexpr int team() {
    int lanes = kWarpSize;
    while (lanes > 1 && lanes * Tokens > Threads) lanes /= 2;
    return lanes;
  }
  static INLINE int token() { return threadIdx.x / team(); }

  TokenScale scale_;
};

}  // namespace kernels
