#include "base/dtype.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>
#include <limits>

#include "base/names.h"

namespace maskforge {
namespace {

// An IEEE 754 format of 16 bits.
template <int FractionBits>
struct ShortFloat {
  static constexpr int kBias = (1 << (14 - FractionBits)) - 1;
  static constexpr u64 kInfinity = (0x7fffU >> FractionBits) << FractionBits;
  static constexpr int kDroppedBits = 52 - FractionBits;

  static double decode(std::uint16_t bits) {
    const u64 magnitude = bits & 0x7fffU;
    double value = std::bit_cast<double>((magnitude << kDroppedBits) + (u64{1023 - kBias} << 52));
    if (magnitude >> FractionBits == 0) {
      value = std::ldexp(static_cast<double>(magnitude), 1 - kBias - FractionBits);
    } else if (magnitude >= kInfinity) {
      value = magnitude == kInfinity ? HUGE_VAL : std::numeric_limits<double>::quiet_NaN();
    }
    return std::bit_cast<double>(std::bit_cast<u64>(value) | u64{bits} >> 15 << 63);
  }

  static std::uint16_t encode(double value) {
    if (std::isnan(value)) return 0x7fff;
    const u64 wide = std::bit_cast<u64>(std::abs(value));
    const int exponent = static_cast<int>(wide >> 52) - 1023 + kBias;
    const int shift = std::min(63, kDroppedBits + std::max(0, 1 - exponent));
    const u64 significand = (wide & ((u64{1} << 52) - 1)) | u64{1} << 52;
    const u64 half = u64{1} << (shift - 1);
    const u64 rounded = (significand + half - 1 + (significand >> shift & 1)) >> shift;
    // The significand's leading one, and a carry out of it, add to the exponent.
    const u64 magnitude = (static_cast<u64>(std::max(0, exponent - 1)) << FractionBits) + rounded;
    return static_cast<std::uint16_t>(std::min(magnitude, kInfinity) |
                                      std::bit_cast<u64>(value) >> 63 << 15);
  }
};

using Half = ShortFloat<10>;
using Brain = ShortFloat<7>;

template <class T>
T read(const void* array, i64 index) {
  T value;
  std::memcpy(&value, static_cast<const char*>(array) + index * sizeof(T), sizeof(T));
  return value;
}

template <class T>
void write(void* array, i64 index, T value) {
  std::memcpy(static_cast<char*>(array) + index * sizeof(T), &value, sizeof(T));
}

}  // namespace

double unit_roundoff(DType dtype) {
  constexpr std::array kByType{0x1p-11, 0x1p-8, 0x1p-24, 0x1p-53};
  return kByType.at(static_cast<std::size_t>(dtype));
}

double underflow_error(DType dtype) {
  constexpr std::array kByType{0x1p-25, 0x1p-126, 0x1p-126, 0x1p-1022};
  return kByType.at(static_cast<std::size_t>(dtype));
}

double load_element(DType dtype, const void* array, i64 index) {
  if (dtype == DType::f16) return Half::decode(read<std::uint16_t>(array, index));
  if (dtype == DType::bf16) return Brain::decode(read<std::uint16_t>(array, index));
  return dtype == DType::f32 ? read<float>(array, index) : read<double>(array, index);
}

void store_element(DType dtype, void* array, i64 index, double value) {
  switch (dtype) {
    case DType::f16:
      return write(array, index, Half::encode(value));
    case DType::bf16:
      return write(array, index, Brain::encode(value));
    case DType::f32:
      return write(array, index, static_cast<float>(value));
    case DType::f64:
      return write(array, index, value);
  }
}

double from_e4m3(std::uint8_t bits) {
  const int exponent = bits >> 3 & 15;
  const int fraction = bits & 7;
  if (exponent == 15 && fraction == 7) return NAN;
  const double size =
      std::ldexp(exponent == 0 ? fraction : 8 + fraction, std::max(exponent, 1) - 10);
  return bits < 128 ? size : -size;
}

std::uint8_t to_e4m3(double value) {
  if (std::isnan(value)) return 0x7f;
  const double size = std::min(std::abs(value), kLargestE4m3);
  const int exponent = size < 0x1p-6 ? -6 : std::ilogb(size);
  const auto steps = static_cast<int>(std::nearbyint(std::ldexp(size, 3 - exponent)));
  return static_cast<std::uint8_t>((std::signbit(value) ? 128 : 0) + 8 * (exponent + 6) + steps);
}

void convert_elements(DType from_type, const void* from, DType to_type, void* to, i64 count) {
  if (from_type == to_type) {
    if (count > 0) std::memcpy(to, from, count * size_of(to_type));
    return;
  }
  constexpr double kFitsEveryType = 65504;
  for (i64 i = 0; i < count; ++i) {
    const double value = load_element(from_type, from, i);
    store_element(to_type, to, i, value);
    if (std::abs(value) > kFitsEveryType && std::isfinite(value) &&
        !std::isfinite(load_element(to_type, to, i))) {
      refuse("the value {} is too large for {}; use a wider type", value, name_of(to_type));
    }
  }
}

}  // namespace maskforge
