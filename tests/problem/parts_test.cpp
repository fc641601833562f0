// The references of gated layers, experts and quantized weights, against plain loops that read the
// test cases' inputs as a kernel would.

#include <cmath>

#include "maskforge/patterns.h"
#include "problem/mask/mask_ops.h"
#include "problem/ops/experts.h"
#include "problem/reference/linear_reference.h"
#include "problem/reference/quantized_reference.h"
#include "support/catch.h"

namespace maskforge::test {
namespace {

constexpr Shape kShape{150, 200};
constexpr i64 kBatch = 80;
const std::vector<i32> kEnds{3, 3, 3, 70};

std::vector<Mask> masks(int count, Shape block) {
  std::vector<Mask> all;
  all.reserve(count);
  for (int i = 0; i < count; ++i) all.push_back(patterns::uniform(kShape, block, 0.4, i));
  return all;
}

std::function<double(i64)> reader(const TestCase& test, int buffer, DType dtype) {
  const Bytes& pattern = std::ranges::find(test.inputs, buffer, &TestInput::buffer)->pattern;
  return [&pattern, dtype](i64 i) {
    return load_element(dtype, pattern.data(), i % (std::ssize(pattern) / size_of(dtype)));
  };
}

// visit(block, row, column, index among the values) for each stored element within the matrix.
void each_weight(const Mask& mask, const std::function<void(i64, i64, i64, i64)>& visit) {
  for (i64 row = 0; row < mask.shape().rows; ++row) {
    visit_runs(mask, false, row, [&](i64 block, i64 col, i64 width, i64 first) {
      for (i64 j = 0; j < width; ++j) visit(block, row, col + j, first + j);
    });
  }
}

std::string error_of(const TestOutput& output, const std::vector<float>& actual) {
  return output.first_error(bytes_of(actual).first(output.bytes())).value_or("");
}

}  // namespace

TEST_CASE("the references of experts agree with loops over their runs", "[problem]") {
  const Shape block = GENERATE(Shape{16, 8}, Shape{25, 50}, kShape);
  const std::vector<Mask> parts = masks(4, block);
  const LinearParameters options{Arithmetic{.dtype = DType::f32}, Epilogue{.bias = true},
                                 Grouping{.experts = 4}};
  const std::vector<Range> runs = runs_of(kEnds, kBatch);
  REQUIRE(runs == std::vector<Range>{{0, 3}, {3, 3}, {3, 3}, {3, 70}});
  const auto each_term = [&](const std::function<void(i64, i64, i64)>& visit) {
    i64 before = 0;
    for (int expert = 0; expert < 4; ++expert) {
      each_weight(parts[expert], [&](i64, i64 row, i64 col, i64 at) {
        for (i64 token = runs[expert].begin; token < runs[expert].end; ++token)
          visit(token * kShape.cols + col, token * kShape.rows + row, before + at);
      });
      before += stored_values(parts[expert]);
    }
  };
  for (const bool transposed : {false, true}) {
    const auto operation =
        experts_operation(transposed ? Pass::input_gradient : Pass::forward, parts, options);
    const TestCase test = experts_test_case(dynamic_cast<const Linear&>(*operation), kBatch, kEnds);
    const Bytes w = test.weights(Layout::bsr).pattern;
    const auto x = reader(test, Linear::kX, DType::f32);
    std::vector<float> y(kBatch * kShape.cols);
    for (i64 expert = 0; expert < 4 && !transposed; ++expert) {
      const auto bias = reader(test, Linear::kBias, DType::f32);
      for (i64 i = runs[expert].begin * kShape.rows; i < runs[expert].end * kShape.rows; ++i)
        y[i] = static_cast<float>(bias(expert * kShape.rows + i % kShape.rows));
    }
    each_term([&](i64 in, i64 out, i64 at) {
      if (transposed) std::swap(in, out);
      y[out] += static_cast<float>(x(in) * load_element(DType::f32, w.data(), at));
    });
    CHECK(error_of(test.outputs[0], y).empty());
  }
  const TestCase test = experts_test_case(WeightGradient(parts, options), kBatch, kEnds, true);
  const auto x = reader(test, WeightGradient::kX, DType::f32);
  const auto dy = reader(test, WeightGradient::kDy, DType::f32);
  std::vector<float> dw(test.outputs[0].elements);
  convert_elements(DType::f32, test.inputs.back().pattern.data(), DType::f32, dw.data(),
                   std::ssize(dw));
  if (!dw.empty()) CHECK_FALSE(error_of(test.outputs[0], dw).empty());
  each_term([&](i64 in, i64 out, i64 at) { dw[at] += static_cast<float>(x(in) * dy(out)); });
  CHECK(error_of(test.outputs[0], dw).empty());
}

TEST_CASE("a gated layer's layouts hold the gate above the up projection", "[problem]") {
  const int experts = GENERATE(0, 1);
  const Linear operation(
      masks(2, {4, 4}),
      {Arithmetic{.dtype = DType::f32}, Epilogue{.bias = true, .activation = Activation::silu},
       Grouping{.gated = true, .experts = experts}},
      false);
  CHECK(decode_operation(encode_operation(operation))->parameters() == operation.parameters());
  const TestCase test = operation.test_case(5);
  const auto x = reader(test, Linear::kX, DType::f32);
  const auto bias = reader(test, Linear::kBias, DType::f32);
  for (const Layout layout : operation.layouts()) {
    const Mask& mask = operation.stored(layout).mask;
    const Bytes w = test.weights(layout).pattern;
    const i64 rows = mask.shape().rows;
    std::vector<double> sums(5 * rows);
    each_weight(mask, [&](i64, i64 row, i64 col, i64 at) {
      for (i64 token = 0; token < 5; ++token)
        sums[token * rows + row] +=
            x(token * kShape.cols + col) * load_element(DType::f32, w.data(), at);
    });
    std::vector<float> y(5 * kShape.rows);
    for (i64 i = 0; i < std::ssize(y); ++i) {
      const double* const gate = &sums[i / kShape.rows * rows + i % kShape.rows];
      y[i] = static_cast<float>(activate(Activation::silu, *gate + bias(i % kShape.rows)) *
                                (gate[rows / 2] + bias(kShape.rows + i % kShape.rows)));
    }
    CHECK(error_of(test.outputs[0], y).empty());
  }
}

TEST_CASE("packed integers are where their layout says", "[problem]") {
  const Quantization kind = GENERATE(Quantization::int4, Quantization::int8);
  const Shape block = GENERATE(Shape{32, 64}, Shape{24, 8}, Shape{10, 10});
  const bool zero_points = GENERATE(false, true);
  const Linear operation(
      masks(1, block)[0],
      {Arithmetic{.dtype = DType::f32},
       WeightFormat{.quantization = kind, .group = 48, .zero_points = zero_points}});
  const TestCase test = operation.test_case(1);
  const Bytes w = test.weights(Layout::bsr).pattern;
  const auto x = reader(test, Linear::kX, DType::f32);
  const QuantizedLayout layout = quantized_layout(operation);
  const Mask& stored = operation.stored(Layout::bsr).mask;
  const Shape side = stored.block();
  std::vector<float> y(kShape.rows);
  each_weight(stored, [&](i64 index, i64 row, i64 col, i64) {
    const i64 at = layout.code_index(index, row % side.rows, col % side.cols);
    const i64 group = layout.scale_index(index, row % side.rows, col % side.cols);
    const int code = kind == Quantization::int8 ? w[at] : w[at / 2] >> (at % 2 * 4) & 15;
    const int zero = zero_points ? w[layout.zero_points_offset(4) + group] : code_count(kind) / 2;
    const double scale = load_element(DType::f32, &w[layout.scales_offset()], group);
    y[row] += static_cast<float>((code - zero) * scale * x(col));
  });
  CHECK(error_of(test.outputs[0], y).empty());
}

TEST_CASE("packed INT4 tells whether all scales are moderate", "[problem]") {
  const Linear operation(masks(1, {32, 64})[0],
                         {WeightFormat{.quantization = Quantization::int4, .group = 64}});
  const auto tells = [&](float scale) {
    QuantizedValues values = test_weights(operation);
    values.scales.back() = scale;
    return pack_quantized(operation, values).at(quantized_layout(operation).moderate_offset(2));
  };
  for (const float scale : {0.0F, -1.0F, 0x1p-118F, 7.96875F}) CHECK(tells(scale) == 1);
  for (const float scale : {0x1p-119F, 7.99F, -8.0F}) CHECK(tells(scale) == 0);
}

TEST_CASE("FP8 output is what the quantizer makes of the product", "[problem]") {
  const Linear operation(
      masks(1, {16, 32})[0],
      {Epilogue{.activation = GENERATE(Activation::none, Activation::relu), .fp8_output = true},
       WeightFormat{.quantization = Quantization::fp8}});
  const TestCase test = operation.test_case(kBatch);
  const Bytes w = test.weights(Layout::bsr).pattern;
  const Bytes& x = test.inputs[0].pattern;
  const auto x_scales = reader(test, Linear::kXScales, DType::f32);
  const auto* const scales = &w[quantized_layout(operation).scales_offset()];
  std::vector<double> y(kBatch * kShape.rows);
  each_weight(operation.mask(), [&](i64 block, i64 row, i64 col, i64 at) {
    for (i64 token = 0; token < kBatch; ++token) {
      y[token * kShape.rows + row] += from_e4m3(w[at]) * load_element(DType::f32, scales, block) *
                                      from_e4m3(x[(token * kShape.cols + col) % x.size()]) *
                                      x_scales(col / 128 * kBatch + token);
    }
  });
  for (double& value : y)
    value = rounded_to(DType::bf16, activate(operation.options().activation, value));
  Fp8Activations made = quantize_activations({y.data(), DType::f64, {kBatch, kShape.rows}});
  CHECK_FALSE(test.outputs[0].first_error(made.codes));
  CHECK(error_of(test.outputs[1], made.scales).empty());
  made.scales.back() *= 1.1F;
  CHECK_FALSE(error_of(test.outputs[1], made.scales).empty());
}

TEST_CASE("quantizers round to the nearest code, and clip nothing", "[problem]") {
  const Quantization kind = GENERATE(Quantization::int4, Quantization::int8, Quantization::fp8);
  const bool zero_points = GENERATE(false, true) && is_integer(kind);
  const Mask mask = masks(1, {16, 24})[0];
  Random random(0);
  std::vector<float> dense(kShape.rows * kShape.cols, NAN);
  each_weight(mask, [&](i64 block, i64 row, i64 col, i64) {
    dense[row * kShape.cols + col] = static_cast<float>((random.symmetric() + 0.5) * (block % 7));
  });
  const Values values{dense.data(), DType::f32, {kShape.rows, kShape.cols}};
  const LinearOptions options{
      .dtype = DType::f32, .quantization = kind, .group = 32, .zero_points = zero_points};
  const QuantizedValues codes = quantize(mask, values, options);
  const std::vector<float> back = dequantize(mask, codes, DType::f32);
  int wrong = 0;
  each_weight(mask, [&](i64 block, i64 row, i64 col, i64) {
    const i64 at = row * kShape.cols + col;
    const double bound = is_integer(kind) ? 0.5001 * codes.scales[row * 7 + col / 32]
                                          : std::abs(dense[at]) / 16 + 0x1p-15;
    wrong += std::abs(back[at] - dense[at]) > bound || (block % 7 == 0 && back[at] != 0) ? 1 : 0;
  });
  CHECK(wrong == 0);
  CHECK(std::ranges::count_if(codes.scales, [&](float scale) {
          return scale != 1 && scale > 12.01F / (kind == Quantization::int4 ? 7 : 127);
        }) == 0);
  std::ranges::fill(dense, INFINITY);
  CHECK_REFUSED(quantize(mask, values, options), "not finite");
}

TEST_CASE("options that no kernel combines are refused", "[problem]") {
  const auto make = [](const char* json, int count = 1, const char* name = "linear") {
    return make_operation(name, json, masks(count, {8, 8}));
  };
  CHECK_REFUSED(make(R"({"experts":1,"residual":true})"), "experts cannot have a residual");
  CHECK_REFUSED(make(R"({"gated":true,"quantization":"fp8","fp8_output":true})", 2),
                "cannot have FP8 output");
  CHECK_REFUSED(make(R"({"norm":"rms","quantization":"fp8"})"), "X in FP8");
  CHECK_REFUSED(make(R"({"norm_after":true})"), "needs a norm");
  CHECK_REFUSED(make(R"({"qk_norm":true})"), "needs both rope_heads");
  CHECK_REFUSED(make(R"({"rope_heads":1001,"rope_key_heads":1})"), "not 1001 + 2 x 1 heads");
  CHECK_REFUSED(make(R"({"live":true,"norm":"rms"})"), "fuses only a bias");
  CHECK_REFUSED(make(R"({"experts":1,"quantization":"fp8"})", 1, "linear_dx"), "no gradients");
  CHECK_REFUSED(make(R"({"experts":1,"norm":"rms"})"), "cannot have a norm");
  CHECK_REFUSED(make(R"({"experts":1025})"), "to 1024, not 1025");
  CHECK_REFUSED(make(R"({"experts":2,"gated":true})", 2), "got 2 masks, but the layer needs 4");
  CHECK_REFUSED(make(R"({"experts":1,"gated":true})", 2, "linear_dx"), "without a gate");
  CHECK_REFUSED(make(R"({"quantization":"int4","group":12})"), "multiple of 8");
  CHECK_REFUSED(make(R"({"zero_points":true})"), "apply to int8 and int4");
  CHECK_REFUSED(make(R"({"fp8_output":true})"), "needs the quantization fp8");
  CHECK_REFUSED(make(R"({"quantization":"fp8","fp8_output":true,"residual":true})"), "residual");
  CHECK_FALSE(make(R"({"experts":2})", 2, "linear_dw")->is_live());
}

}  // namespace maskforge::test
