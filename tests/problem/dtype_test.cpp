#include <cmath>

#include "samples.h"

namespace maskforge::test {
namespace {

int bits_of(DType dtype, double value) {
  std::uint16_t bits = 0;
  store_element(dtype, &bits, 0, value);
  return bits;
}

double value_of(DType dtype, int bits) { return load_element(dtype, &bits, 0); }

}  // namespace

TEST_CASE("16-bit floats have IEEE 754's bit patterns", "[problem]") {
  CHECK(bits_of(DType::f16, 1) == 0x3c00);
  CHECK(bits_of(DType::f16, -65504) == 0xfbff);
  CHECK(bits_of(DType::f16, 0x1p-24) == 1);
  CHECK(bits_of(DType::f16, 65520) == 0x7c00);
  CHECK(bits_of(DType::bf16, 1) == 0x3f80);
  CHECK(bits_of(DType::bf16, -0.0) == 0x8000);
  CHECK(bits_of(DType::bf16, 1e-300) == 0);
  CHECK(std::isnan(value_of(DType::bf16, bits_of(DType::bf16, std::nan("")))));
}

TEST_CASE("every 16-bit float is kept, and what lies between goes to the nearest or the even",
          "[problem]") {
  const DType dtype = GENERATE(DType::f16, DType::bf16);
  int wrong = 0;
  for (int bits = 0; bits + 1 < bits_of(dtype, HUGE_VAL); ++bits) {
    const double middle = (value_of(dtype, bits) + value_of(dtype, bits + 1)) / 2;
    wrong += bits_of(dtype, value_of(dtype, bits)) != bits ||
             bits_of(dtype, middle) != bits + bits % 2 ||
             bits_of(dtype, std::nextafter(middle, 0)) != bits ||
             bits_of(dtype, std::nextafter(middle, HUGE_VAL)) != bits + 1;
  }
  CHECK(wrong == 0);
}

TEST_CASE("a value that a narrower type cannot hold is refused", "[problem]") {
  const double value = 1e5;
  std::uint16_t half = 0;
  CHECK_REFUSED(convert_elements(DType::f64, &value, DType::f16, &half, 1), "too large for f16");
}

}  // namespace maskforge::test
