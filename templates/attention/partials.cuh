// A list that is too long for one CTA is split: each of `splits` parts takes every so-many-th
// chunk, which stays even whatever masking hides. A part leaves a partial for each of its rows: the
// accumulators in f32, and behind those of an output its log-sum-exp to the base 2.
#pragma once

#include "templates/attention/operands.cuh"
#include "templates/ptx/math.cuh"

namespace kernels {

// They lie behind the terms, with those of a row side by side.
template <AttentionConfig C>
INLINE float* partial(const AttentionOperands& operands, i64 row, int split) {
  return reinterpret_cast<float*>(operands.terms(C.heads)) +
         (row * C.splits + split) * C.partial_floats();
}

// A row's partials, added in a fixed order. Each lane has some neighbouring columns.
template <AttentionConfig C>
struct JoinedRow {
  static constexpr int kSize = C.joined_size() / kWarpSize;
  using Columns = Vector<float, kSize>;

  Columns acc{};
  float lse2 = 0;

  // Of `Count` partials that are `pitch` floats apart, this warp adds every `Warps`-th from `first`
  // on. The weights, and the log-sum-exp, are those among all.
  template <int Count, int Warps>
  static INLINE JoinedRow of(const float* partials, int pitch, int first) {
    constexpr int kIterations = (Count + Warps - 1) / Warps;
    constexpr int kLaneIterations = (Count + kWarpSize - 1) / kWarpSize;
    const auto lse2_of = [&](int i) {
      if (i >= Count) return -infinity();
      return C.role == Role::output ? partials[i * pitch + C.joined_size()] : 0.0f;
    };
    // All loads come first.
    Columns parts[kIterations];
    float own[kIterations];
    UNROLL
    for (int i = 0; i < kIterations; ++i) {
      const int number = i * Warps + first;
      parts[i] =
          reinterpret_cast<const Columns*>(partials + min(number, Count - 1) * pitch)[lane_id()];
      own[i] = lse2_of(number);
    }
    Weights weights{0, 1};
    if constexpr (C.role == Role::output && Warps == 1) {
      weights = weights_of<1>(own);
    } else if constexpr (C.role == Role::output) {
      float all[kLaneIterations];
      UNROLL
      for (int i = 0; i < kLaneIterations; ++i) all[i] = lse2_of(i * kWarpSize + lane_id());
      weights = weights_of<kWarpSize>(all);
    }
    JoinedRow row{.lse2 = weights.top + __log2f(weights.total)};
    const float factor = weights.total == 0 ? 0 : fast_reciprocal(weights.total);
    UNROLL
    for (int i = 0; i < kIterations; ++i)
      row.add(parts[i], fast_exp2(own[i] - weights.top) * factor);
    return row;
  }

  INLINE void add(const Columns& more, float weight) {
    UNROLL
    for (int j = 0; j < kSize; ++j) acc.at[j] += weight * more.at[j];
  }

  INLINE void store(u16* row, int size) const {
    if constexpr (C.is_ragged() || C.width() < C.joined_size()) {
      if (lane_id() * kSize >= size) return;
    }
    store_rounded<C.element, kSize>(row + lane_id() * kSize, acc.at);
  }
  INLINE void store_lse(const AttentionOperands& operands, i64 index) const {
    if (operands.lse != nullptr && lane_id() == 0)
      static_cast<float*>(operands.lse)[index] = lse2 * kLogOf2;
  }
  INLINE void store_partial(float* to) const {
    reinterpret_cast<Columns*>(to)[lane_id()] = acc;
    if (lane_id() == 0) to[C.joined_size()] = lse2;
  }

 private:
  struct Weights {
    float top;
    float total;  // relative to that
  };

  // Over this lane's values, or over all lanes'.
  template <int Lanes, int Size>
  static INLINE Weights weights_of(const float (&lse2)[Size]) {
    float top = lse2[0];
    UNROLL
    for (int i = 1; i < Size; ++i) top = fmaxf(top, lse2[i]);
    UNROLL
    for (int bit = 1; bit < Lanes; bit *= 2) top = fmaxf(top, __shfl_xor_sync(kAllLanes, top, bit));
    if (top == -infinity()) top = 0;
    float total = 0;
    UNROLL
    for (int i = 0; i < Size; ++i) total += fast_exp2(lse2[i] - top);
    UNROLL
    for (int bit = 1; bit < Lanes; bit *= 2) total += __shfl_xor_sync(kAllLanes, total, bit);
    return {top, total};
  }
};

}  // namespace kernels
