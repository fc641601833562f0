// Quantized weights: where problem/weights/quantized_layout.h has them, and how they become the
// layer's type.
#pragma once

#include "templates/linear/linear.cuh"
#include "templates/ptx/fp8.cuh"
#include "templates/ptx/pairs.cuh"

namespace kernels {

// The elements of X and W where both have one type: the layer's own, or FP8 with its scales.
template <auto C, bool IsFp8 = C.format.kind == Quantization::fp8>
struct Factor : Number<C.element> {};

template <auto C>
struct Factor<C, true> {
  using Stored = u8;
  static INLINE float widen(u8 byte) { return widen_fp8(byte); }
};

INLINE const float* block_scales(const LinearOperands& operands) {
  return weights_at<float>(operands, operands.scales_offset);
}

// Token by token, for the group of that column.
INLINE const float* token_scales(const LinearOperands& operands, u32 col) {
  return static_cast<const float*>(operands.x_scales) + col / kFp8Group * operands.x_scales_stride;
}

constexpr int kCodeChunk = 8;  // columns of integers

template <auto C>
struct CodeLayout {
  static constexpr int kStripRows = C.format.strip_rows;
  static constexpr int kChunkBytes = C.format.code_bits();  // of one row
  static constexpr int kChunks = C.block_cols / kCodeChunk;
  static constexpr int kGroups = C.block_cols / C.format.group;

  // A block's row has `Runs` chunks or scales. An index is the sum of these two.
  template <int Runs>
  static INLINE i64 of_row(u32 row) {
    return i64{row / kStripRows} * Runs * kStripRows + row % 8 * (kStripRows / 8) +
           row % kStripRows / 8;
  }
  template <int Runs>
  static INLINE i64 of_run(i64 block, u32 run) {
    return block * C.block_rows * Runs + run * kStripRows;
  }

  static INLINE u32 group_of(u32 chunk) { return chunk / (C.format.group / kCodeChunk); }

  static INLINE const u8* codes(const LinearOperands& operands, u32 row) {
    return static_cast<const u8*>(operands.w) + of_row<kChunks>(row) * kChunkBytes;
  }
  static INLINE const Stored<C.element>* scales(const LinearOperands& operands, u32 row) {
    return weights_at<Stored<C.element>>(operands, operands.scales_offset) + of_row<kGroups>(row);
  }
  static INLINE const u8* zero_points(const LinearOperands& operands, u32 row) {
    return weights_at<u8>(operands, operands.zero_points_offset) + of_row<kGroups>(row);
  }
};

// `Size` neighbouring weights of one chunk, in any type.
template <auto C, int Size>
INLINE Vector<Stored<C.element>, Size> load_dequantized(const LinearOperands& operands, u32 block,
                                                        u32 row, u32 col) {
  using Layout = CodeLayout<C>;
  using Type = Number<C.element>;
  constexpr int kBits = C.format.code_bits();
  const u32 chunk = col / kCodeChunk;
  const u8* const from =
      Layout::codes(operands, row) + Layout::template of_run<Layout::kChunks>(block, chunk) * kBits;
  const u64 codes =
      kBits == 4 ? *reinterpret_cast<const u32*>(from) : *reinterpret_cast<const u64*>(from);
  const i64 group = Layout::template of_run<Layout::kGroups>(block, Layout::group_of(chunk));
  const Accumulator<C.element> scale = Type::widen(Layout::scales(operands, row)[group]);
  const int zero =
      C.format.zero_points ? Layout::zero_points(operands, row)[group] : 1 << kBits - 1;
  Vector<Stored<C.element>, Size> weights;
  UNROLL
  for (int i = 0; i < Size; ++i) {
    const u32 own = Size == kCodeChunk ? i : col % kCodeChunk + i;
    const u32 place = kBits == 4 ? own % 2 * 4 + own / 2 : own;
    const int code = static_cast<int>(codes >> place * kBits) & (1 << kBits) - 1;
    weights.at[i] = Type::narrow((code - zero) * scale);
  }
  return weights;
}

// The codes in the low bits of a word's halves, plus a constant, as 16-bit floats. A code is put
// where the last bits of a float count ones, so nothing is converted and nothing is rounded.
template <Element E, int Bits>
INLINE u32 offset_codes(u32 halves) {
  if constexpr (E == Element::f16) {
    return mask_and_flip(halves, both_halves((1 << Bits) - 1), both_halves(0x6400));  // 1024
  } else if constexpr (Bits == 4) {
    return mask_and_flip(halves, both_halves(0xf), both_halves(0x4300));  // 128
  } else {
    // A bf16 has room for seven bits. The eighth decides whether 128 is taken off, or 256.
    return subtract_pairs<E>(mask_and_flip(halves, both_halves(0x7f), both_halves(0x4300)),
                             mask_and_flip(halves, both_halves(0x80), both_halves(0x4380)));
  }
}

// Two weights in f16 or bf16, from their offset_codes(). `scale` and `zero_point` are in both
// halves.
template <Element E, WeightFormat F>
INLINE u32 dequantize_pair(u32 pair, u32 scale, u32 zero_point) {
  constexpr int kBits = F.code_bits();
  constexpr bool kIsCentred = E == Element::bf16 && kBits == 8 && !F.zero_points;
  constexpr u32 kMiddle = both_halves((E == Element::f16 ? 0x6400 : 0x4300) + (1 << kBits - 1));
  const u32 zero = F.zero_points ? offset_codes<E, kBits>(zero_point) : kMiddle;
  return multiply_pairs<E>(kIsCentred ? pair : subtract_pairs<E>(pair, zero), scale);
}

// A chunk of one row.
template <Element E, WeightFormat F>
INLINE uint4 unpack(const u32* codes, u32 scale, u32 zero_point) {
  constexpr int kBits = F.code_bits();
  u32 pairs[4];
  UNROLL
  for (int i = 0; i < 4; ++i) {
    u32 pair;
    if constexpr (kBits == 4) {
      pair = offset_codes<E, kBits>(codes[0] >> 4 * i);
    } else {
      pair = __byte_perm(codes[i / 2], 0x64, i % 2 == 0 ? 0x4140 : 0x4342);
      if constexpr (E == Element::bf16) pair = offset_codes<E, kBits>(pair);
    }
    pairs[i] = dequantize_pair<E, F>(pair, scale, zero_point);
  }
  return {pairs[0], pairs[1], pairs[2], pairs[3]};
}

constexpr int kShrinkBits = 8;

INLINE bool has_moderate_scales(const LinearOperands& operands) {
  return operands.moderate_offset > 0 &&
         __ldg(weights_at<u8>(operands, operands.moderate_offset)) != 0;
}

// As unpack(), but over 2^kShrinkBits, and in 9 instructions instead of 15. It is for bf16 and INT4
// with the zero point 8. By itself, a nibble of a half's low byte is a subnormal number, or one
// with the same step. One fma scales and centres it, and rounds once: 8 times the scale is exact.
// This is only for moderate scales: larger ones would overflow, and smaller ones lose bits.
INLINE uint4 unpack_shrunk(u32 codes, u32 two_scales, int half) {
  const auto scaled = [&](int exponent, u32 sign = 0) {
    const u32 power = both_halves(sign << 15 | (127 + exponent - kShrinkBits) << 7);
    return repeat_half(multiply_pairs<Element::bf16>(two_scales, power), half);
  };
  const auto pair = [&](int i) {
    const u32 nibbles = codes >> i / 2 * 8 & both_halves(0xf << i % 2 * 4);
    return fma_pairs<Element::bf16>(nibbles, scaled(133 - i % 2 * 4), scaled(3, 1));
  };
  return {pair(0), pair(1), pair(2), pair(3)};
}

}  // namespace kernels
