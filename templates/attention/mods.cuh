// A kernel's source defines those functions of its mod that the config announces. The rest is what
// they are made of. None of it calls a subroutine for 32 bits, which would serialise wgmma.
#pragma once

#include "templates/attention/operands.cuh"

namespace kernels {

struct ModPlace {
  int b;    // sequence
  int h;    // head of Q
  int q;    // the query's position
  int k;    // key
  int row;  // the query's number
  // k - q, in forms that let a thread share what follows from it among the scores of a diagonal.
  int ahead;
  float real_ahead;
};

// A condition within the mask that the lanes of a warp share the work for. It is alike for all own
// tokens with the same group(a, at), and holds(a, at, group) reads nothing else of them. Unless
// `kHasGroups`, all are in one.
template <int Number>
struct ModTerm;

// It leaves `slope` as it is, unless the config has mods_slope.
template <AttentionConfig C>
INLINE float mod_score(const AttentionOperands& a, ModPlace at, float score, float& slope);
template <AttentionConfig C>
INLINE bool mod_mask(const AttentionOperands& a, ModPlace at, const bool* terms);
// In its place if the config has mask_in_bits: a bit for each of a thread's columns of a chunk, of
// which `at` is the first.
template <AttentionConfig C>
INLINE u32 mod_mask_bits(const AttentionOperands& a, ModPlace at, const u32* terms);
template <AttentionConfig C>
INLINE float mod_sink(const AttentionOperands& a, ModPlace at);

// Those of a thread's columns that lie less than `distance` after its first. It has two of each 8.
INLINE u32 columns_before(int distance) {
  const int own = max(distance, 0);
  return __funnelshift_lc(~0U, 0, own / 8 * 2 + min(own % 8, 2));
}

// It compares with positions as the value does, and its sum with one does not overflow.
template <class Int>
INLINE int near_positions(Int value) {
  return int(max(Int(-(1 << 29)), min(value, Int(1 << 29))));
}

INLINE u32 unsigned_of(int value) { return value; }
INLINE u64 unsigned_of(i64 value) { return value; }

// A negative index counts from the end, and one outside takes the last element.
template <class Int>
INLINE i64 offset_of(Int index, i64 size, i64 stride) {
  const auto count = unsigned_of(Int(size));
  return u32(min(unsigned_of(index) + (index < 0 ? count : 0), count - 1)) * stride;
}

// Rounds down, and gives 0 for a divisor of 0. Flipping the bits of a negative dividend leaves one
// unsigned division, which for a constant is a product or a shift.
template <class Int>
INLINE Int floor_quotient(Int a, Int b) {
  const auto size = b < 0 ? 0 - unsigned_of(b) : unsigned_of(b);
  const auto top = b < 0 ? 0 - unsigned_of(a) : unsigned_of(a);
  const decltype(top) flip = (b < 0 ? a > 0 : a < 0) ? ~decltype(top){} : 0;
  return b == 0 ? 0 : Int((top ^ flip) / (b == 0 ? 1 : size) ^ flip);
}

template <class Int>
INLINE Int floor_remainder(Int a, Int b) {
  return Int(unsigned_of(a) - unsigned_of(floor_quotient(a, b)) * b);
}

// One step of Newton's method makes it exact wherever a float can be.
INLINE float quotient(float a, float b) {
  const float reciprocal = fast_reciprocal(b);
  const float guess = a * reciprocal;
  const float better = fmaf(fmaf(-b, guess, a), reciprocal, guess);
  return better == better ? better : guess;
}

INLINE float square_root(float x) {
  const float reciprocal = rsqrtf(x);
  const float guess = x * reciprocal;
  const float better = fmaf(fmaf(-guess, guess, x), 0.5f * reciprocal, guess);
  return x == 0 || x == infinity() ? x : better;
}

// For f16, whose weights have more bits than fast_tanh() promises.
INLINE float tanh_by_exp2(float x) {
  return fmaf(fast_reciprocal(1 + fast_exp2(x * float(2 * kLog2E))), -2, 1);
}

}  // namespace kernels
