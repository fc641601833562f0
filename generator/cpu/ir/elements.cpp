#include "generator/cpu/ir/elements.h"

#include <bit>

namespace maskforge::cpu {
namespace {

// Where the CPU has no instruction for a conversion, LLVM would call a library. These work on the
// bits instead, held in 32-bit lanes.

constexpr int kInfinity = 0x7f800000;
constexpr int kRebias = (127 - 15) << 23;        // from f16's exponent to f32's
constexpr int kMinNormalF16 = (127 - 14) << 23;  // as an f32

Value bits_of(const Value& real) { return cast("bitcast", real, Scalar::i32); }
Value real_of(const Value& bits) { return cast("bitcast", bits, Scalar::f32); }

// Drops `count` low bits, rounding to nearest even.
Value round_off(const Value& bits, int count) {
  return (bits + ((1 << (count - 1)) - 1) + (bits >> count & 1)) >> count;
}

Value from_f16(const Value& half) {
  const Value size = half & 0x7fff;
  const Value subnormal = bits_of(cast("sitofp", size, Scalar::f32) * 0x1p-24);
  const Value normal = select(less(size, 0x7c00), (size << 13) + kRebias, size << 13 | kInfinity);
  return real_of(select(less(size, 0x400), subnormal, normal) | (half & 0x8000) << 16);
}

Value to_f16(const Value& real) {
  const Value bits = bits_of(real);
  const Value size = bits & 0x7fffffff;
  // The last place of 0.5 is 2^-24, as is that of a subnormal f16, so the addition rounds.
  const Value subnormal = bits_of(real_of(size) + 0.5) & 0x7ff;
  const Value normal = min(round_off(size - kRebias, 13), 0x7c00);
  const Value number = select(less(size, kMinNormalF16), subnormal, normal);
  return select(less(kInfinity, size), 0x7e00, number) | (bits >> 16 & 0x8000);
}

Value to_bf16(const Value& real) {
  return select(equal(real, real), round_off(bits_of(real), 16), 0x7fc0);
}

}  // namespace

Value load_first(const Pointer& from, int count, int lanes, const CpuArchitecture& architecture) {
  // Without a mask, it takes a load and a shuffle for each bit of the count.
  if (architecture.masks_loads && count < lanes && !std::has_single_bit(static_cast<u32>(count))) {
    return from.load_masked(count, lanes);
  }
  return resize(count == lanes ? from.load_in_order(count) : from.load(count), lanes);
}

Value Elements::load(const Pointer& from, int count, int lanes) const {
  return decode(load_first(from, count, lanes, architecture_));
}

Value Elements::decode(const Value& stored) const {
  if (stored.type().scalar == accumulator()) return stored;
  if (dtype_ == DType::f16 && architecture_.converts_f16) {
    return cast("fpext", cast("bitcast", stored, Scalar::f16), Scalar::f32);
  }
  const Value bits = cast("zext", stored, Scalar::i32);
  return dtype_ == DType::f16 ? from_f16(bits) : real_of(bits << 16);
}

Value Elements::encode(const Value& acc) const {
  if (!is_short()) return acc;
  if (dtype_ == DType::f16 && architecture_.converts_f16) {
    return cast("bitcast", cast("fptrunc", acc, Scalar::f16), Scalar::i16);
  }
  return cast("trunc", dtype_ == DType::f16 ? to_f16(acc) : to_bf16(acc), Scalar::i16);
}

void Elements::store(const Pointer& to, const Value& acc) const { to.store(encode(acc)); }

void Elements::widen(const Pointer& from, const Pointer& to, i64 count) const {
  constexpr int kUnroll = 4;
  const auto copy = [&](const Value& start, i64 length) {
    for (i64 done = 0; done < length; done += lanes()) {
      const int part = static_cast<int>(std::min<i64>(lanes(), length - done));
      (to + start + done).store(resize(load(from + start + done, part, lanes()), part));
    }
  };
  const i64 step = kUnroll * lanes();
  const i64 whole = count / step * step;
  from.address.function()->loop(0, whole, step, [&](const Value& start) { copy(start, step); });
  copy(whole, count - whole);
}

// With its bits in the places of an f16's, an e4m3 is 256 times too small.
Value from_e4m3(const Value& codes, const CpuArchitecture& architecture) {
  const Value half = cast("sext", codes, Scalar::i16) << 7 & ~0x4000;
  const Value with_nans = select(equal(half & 0x3f80, 0x3f80), 0x7e00, half);
  return Elements(DType::f16, architecture).decode(with_nans) * 256.0;
}

Value to_e4m3(const Value& reals) {
  constexpr int kLargest = 0x7e;
  constexpr int kMinNormal = (127 - 6) << 23;
  const Value bits = bits_of(reals);
  const Value size = bits & 0x7fffffff;
  // The last place of 2^14 is 2^-9, as is that of a subnormal e4m3.
  const Value subnormal = bits_of(real_of(size) + 0x1p14) & 0xf;
  const Value normal = min(round_off(size - ((127 - 7) << 23), 20), kLargest);
  const Value number = select(less(size, kMinNormal), subnormal, normal);
  return cast("trunc", select(less(kInfinity, size), 0x7f, number) | (bits >> 24 & 0x80),
              Scalar::i8);
}

}  // namespace maskforge::cpu
