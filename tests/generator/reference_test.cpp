// What every other test trusts: the reference, its error bound, and packing.

#include <cmath>

#include "base/dtype.h"
#include "maskforge/patterns.h"
#include "problem/mask/mask_ops.h"
#include "problem/reference/linear_reference.h"
#include "support/catch.h"
#include "support/problems.h"

namespace maskforge::test {

TEST_CASE("the reference's activations have their textbook values", "[generator]") {
  CHECK(activate(Activation::relu, -1) == 0);
  CHECK(std::abs(activate(Activation::gelu, 1) - 0.8413447460685429) < 1e-15);
  CHECK(std::abs(activate(Activation::gelu_tanh, 1) - 0.8411919906082768) < 1e-15);
  CHECK(std::abs(activate(Activation::silu, 1) - 0.7310585786300049) < 1e-15);
}

TEST_CASE("no activation is steeper than the error bound assumes", "[generator]") {
  const auto activation = parse_name<Activation>(GENERATE(from_range(Names<Activation>::kNames)));
  constexpr double kStep = 1.0 / 64;
  double steepest = 0;
  double excess = 0;
  for (int i = -1000; i < 1000; ++i) {
    const auto [value, slope] = activation_at(activation, i * kStep);
    steepest = std::max(steepest, std::abs(value - activate(activation, (i - 1) * kStep)) / kStep);
    excess = std::max(excess, steepest - slope);
  }
  CAPTURE(name_of(activation));
  CHECK(excess == 0);
}

TEST_CASE("the error bound admits one rounding, and not a lost term or a NaN", "[generator]") {
  const DType dtype = GENERATE(DType::f16, DType::bf16, DType::f32, DType::f64);
  const Linear operation(patterns::uniform({16, 4096}, {16, 16}, 1), {Arithmetic{.dtype = dtype}});
  const TestOutput y = operation.test_case(100).outputs.at(0);
  Bytes actual(y.bytes());
  for (i64 i = 0; i < y.elements; ++i)
    store_element(dtype, actual.data(), i, y.expected[i % y.expected.size()]);
  CHECK_FALSE(y.first_error(actual));

  // The mean size of one of the 4096 terms.
  const double term = 0.25 * 3 / 64;
  const i64 last = y.elements - 1;
  const double wrong = GENERATE_COPY(load_element(dtype, actual.data(), last) + term, std::nan(""));
  store_element(dtype, actual.data(), last, wrong);
  CHECK_CONTAINS(y.first_error(actual).value_or(""), fmt::format("element {} is", last));
}

TEST_CASE("one wrong element is found anywhere in an output that threads share", "[generator]") {
  constexpr i64 kElements = (9 << 20) + 1;
  const TestOutput y{.expected = {0, 0, 0}, .tolerance = {0.5, 0.5, 0.5}, .elements = kElements};
  std::vector<float> actual(kElements);
  for (const i64 at : {i64{0}, i64{3}, kElements / 2, kElements / 2 + 1, kElements - 1}) {
    actual[at] = 1;
    CHECK_CONTAINS(y.first_error(bytes_of(actual)).value_or(""), fmt::format("element {} is", at));
    actual[at] = 0;
  }
  CHECK_FALSE(y.first_error(bytes_of(actual)));
  actual[kElements / 3] = 0.25;
  CHECK_FALSE(y.first_error(bytes_of(actual)));
}

TEST_CASE("every layout holds the masked matrix, and zeros elsewhere", "[generator]") {
  const int seed = GENERATE(range(0, 12));
  Random random(seed);
  const Mask mask = random_linear(true, random)->mask();
  const auto [rows, cols] = mask.shape();
  const auto index_in = [](const Mask& in, i64 row, i64 col) -> i64 {
    const auto stored = in.columns(row / in.block().rows);
    const auto found = std::ranges::find(stored, col / in.block().cols);
    if (found == stored.end()) return -1;
    return ((&*found - in.columns().data()) * in.block().rows + row % in.block().rows) *
               in.block().cols +
           col % in.block().cols;
  };
  // Entries outside the mask, and the padding of ragged blocks, must not be looked at.
  std::vector<float> dense(rows * cols, std::nanf(""));
  std::vector<float> blocks(stored_values(mask), std::nanf(""));
  for (i64 i = 0; i < rows * cols; ++i) {
    const i64 at = index_in(mask, i / cols, i % cols);
    if (at >= 0) dense[i] = blocks[at] = static_cast<float>(i + 1);
  }
  for (const Layout layout : {Layout::bsr, Layout::bsr16, Layout::bsr64, Layout::grouped8,
                              Layout::grouped16, Layout::dense}) {
    const StoredMask stored = stored_mask(mask, layout);
    std::vector<i64> place(mask.grid().rows);
    for (i64 i = 0; i < std::ssize(place); ++i)
      place.at(stored.row_order.empty() ? i : stored.row_order[i]) = i;
    const i64 height = mask.block().rows;
    std::vector<double> expected(stored_values(stored.mask));
    for (i64 i = 0; i < rows * cols; ++i) {
      const i64 row = place[i / cols / height] * height + i / cols % height;
      if (!std::isnan(dense[i])) expected.at(index_in(stored.mask, row, i % cols)) = dense[i];
    }
    CAPTURE(seed, name_of(layout));
    CHECK(
        std::ranges::equal(pack_values(mask, {dense.data(), DType::f32, true}, stored, DType::f64),
                           bytes_of(expected)));
    CHECK(std::ranges::equal(
        pack_values(mask, {blocks.data(), DType::f32, false}, stored, DType::f64),
        bytes_of(expected)));
  }
}

TEST_CASE("parameters leave their defaults out, and batches round up", "[generator]") {
  const Mask mask = patterns::uniform({8, 8}, {4, 4}, 1);
  CHECK(Linear(mask, {}).parameters() == R"({"dtype":"bf16"})");
  const Linear full(mask, {Arithmetic{DType::f16},
                           Epilogue{.bias = true, .activation = Activation::gelu, .residual = true},
                           Resources{.sm_limit = 100}});
  CHECK(full.parameters() ==
        R"({"activation":"gelu","bias":true,"dtype":"f16","residual":true,"sm_limit":100})");
  CHECK(decode_operation(encode_operation(full))->parameters() == full.parameters());
  CHECK(buckets(std::vector<i64>{300, 1, 512, 17}) == std::vector<i64>{1, 32, 512});
  CHECK_REFUSED(buckets(std::vector<i64>{0}), "from 1 to");
}

TEST_CASE("a stored count is a whole number that fits", "[generator]") {
  CHECK(parse_canonical_json<LinearParameters>(R"({"sm_limit":7})").sm_limit == 7);
  for (const char* value : {"2.5", "1e99", "4294967297", "-1", "true"}) {
    CHECK_THROWS_AS(
        parse_canonical_json<LinearParameters>(fmt::format(R"({{"threads":{}}})", value)),
        InputError);
  }
}

}  // namespace maskforge::test
