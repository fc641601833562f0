#include <cstring>
#include <future>
#include <numeric>

#include "maskforge/patterns.h"
#include "support/catch.h"
#include "support/fixture.h"

namespace maskforge::test {
namespace {

// W = [[1, 2, 0, 0], [3, 4, 0, 0]] in blocks of 2x2, with room for the operands on the device.
struct SmallLayer : Fixture {
  Mask mask{{2, 4}, {2, 2}, {0, 1}, {0}};
  LinearLayer layer =
      library().linear(mask, {.dtype = DType::f32, .batches = {1}, .compact = true});
  std::vector<float> blocks{1, 2, 3, 4};
  Weights weights = layer.pack({blocks.data(), DType::f32, {1, 2, 2}});
  Memory memory = device->allocate(1024);
  float* x = static_cast<float*>(memory.get());
  float* y = x + 64;

  SmallLayer() { std::iota(x, x + 64, 1.0F); }
  std::vector<float> outputs(int count) const { return {y, y + count}; }
};

}  // namespace

TEST_CASE_METHOD(SmallLayer, "values come dense or as blocks, in any type, from anywhere",
                 "[runtime]") {
  const std::vector<double> dense{1, 2, 99, 99, 3, 4, 99, 99};
  const Memory on_device = device->allocate(64);
  std::memcpy(on_device.get(), dense.data(), 64);
  const Memory own = device->allocate(static_cast<i64>(layer.weights_bytes()));
  for (const Weights& each : {weights, layer.pack({dense.data(), DType::f64, {2, 4}}),
                              layer.pack({on_device.get(), DType::f64, {2, 4}}, own.get())}) {
    std::fill_n(y, 4, 0);
    layer.run({.x = x, .weights = each, .y = y, .batch = 2});
    CHECK(outputs(4) == std::vector<float>{5, 11, 17, 39});
  }
  CHECK(std::equal(blocks.begin(), blocks.end(), static_cast<const float*>(own.get())));
}

TEST_CASE_METHOD(SmallLayer, "strides may repeat a row, or interleave x and y", "[runtime]") {
  layer.run({.x = x, .weights = weights, .y = y, .batch = 2, .x_stride = 0});
  CHECK(outputs(4) == std::vector<float>{5, 11, 5, 11});
  layer.run({.x = x, .weights = weights, .y = x + 4, .batch = 2, .x_stride = 6, .y_stride = 6});
  CHECK(std::vector(x, x + 12) == std::vector<float>{1, 2, 3, 4, 5, 11, 7, 8, 9, 10, 23, 53});
}

TEST_CASE_METHOD(SmallLayer, "bad values are refused with their shape", "[runtime]") {
  CHECK_REFUSED(layer.pack({x, DType::f32, {4, 2}}), "the values are 4x2, but the mask is 2x4");
  CHECK_REFUSED(layer.pack({x, DType::f32, {4, 2}}), "--transpose");
  CHECK_REFUSED(layer.pack({x, DType::f32, {2, 2, 2}}),
                "the dense matrix [2, 4] or the blocks [1, 2, 2]");
  CHECK_REFUSED(layer.pack({nullptr, DType::f32, {2, 4}}), "null");
  CHECK_REFUSED(layer.pack({x, DType::f32, {2, 4}}, x + 1), "256 bytes");
  blocks[0] = 1e6;
  CHECK_REFUSED(
      library().linear(mask, {.dtype = DType::f16}).pack({blocks.data(), DType::f32, {1, 2, 2}}),
      "too large for f16");
}

TEST_CASE_METHOD(SmallLayer, "bad operands are refused before anything runs", "[runtime]") {
  const auto refusal = [&](const std::function<void(LinearOperands&)>& change) {
    LinearOperands operands{.x = x, .weights = weights, .y = y, .batch = 2};
    change(operands);
    return error_of([&] { layer.run(operands); });
  };
  CHECK_CONTAINS(refusal([](auto& o) { o.batch = -1; }), "the batch is -1");
  CHECK_CONTAINS(refusal([](auto& o) { o.x = nullptr; }), "x is null");
  CHECK_CONTAINS(refusal([&](auto& o) { o.x = blocks.data(); }), "x is in host memory");
  CHECK_CONTAINS(refusal([&](auto& o) { o.y = reinterpret_cast<char*>(y) + 2; }),
                 "no multiple of 4 bytes");
  CHECK_CONTAINS(refusal([&](auto& o) { o.y = x + 7; }), "y overlaps x");
  CHECK_CONTAINS(refusal([](auto& o) { o.y_stride = 1; }), "y_stride is 1");
  CHECK_CONTAINS(refusal([&](auto& o) { o.bias = x; }), "requested without one");

  const LinearLayer other =
      library().linear(mask, {.dtype = DType::f64, .bias = true, .compact = true});
  CHECK_REFUSED(other.run({.x = x, .weights = weights, .bias = x, .y = y, .batch = 1}), "in f32");
  const Weights wide = other.pack({blocks.data(), DType::f32, {1, 2, 2}});
  CHECK_REFUSED(other.run({.x = x, .weights = wide, .y = y, .batch = 1}), "bias is null");
  CHECK_NOTHROW(layer.run({.weights = weights, .batch = 0}));
}

TEST_CASE_METHOD(SmallLayer, "bad requests are refused, and record nothing", "[runtime]") {
  const std::string before = read_text(database);
  CHECK_REFUSED(library().linear(patterns::uniform({32, 32}, {100000, 8}, 1)), "far larger");
  CHECK_REFUSED(library().linear(mask, {.batches = {1, -4}}), "not -4");
  CHECK_REFUSED(library().linear(mask, {.layouts = 3}), "1 or 2");
  CHECK_REFUSED(library().linear(mask, {.sm_limit = -1}), "sm_limit is -1");
  CHECK_REFUSED(library().linear(mask, {.name = "caf\xe9"}), "UTF-8");
  CHECK_REFUSED(library().linear(mask, {.dtype = static_cast<DType>(9)}), "9 is no type");
  CHECK_REFUSED(Library({.device = "tpu"}), "unknown device 'tpu'");
  CHECK(read_text(database) == before);
}

TEST_CASE_METHOD(Fixture, "a layer that needs a workspace says so", "[runtime]") {
  const Variable dense_wins("MASKFORGE_TEST_DENSE_WINS", "1");
  tune({4});
  const LinearLayer layer = request({4});
  const PlacedProduct product(*device, *operation, 4);
  CHECK_REFUSED(layer.run(product.operands(product.pack(layer))), "use make_workspace()");
}

TEST_CASE_METHOD(Fixture, "threads share a library and its layers", "[runtime]") {
  const Library shared = library();
  std::vector<std::future<std::string>> errors;
  for (i64 i = 0; i < 8; ++i) {
    errors.push_back(std::async(std::launch::async, [&, i] {
      return error(shared.linear(operation->mask(), {.batches = {1 + i % 3}}), 1 + i);
    }));
  }
  for (auto& each : errors) CHECK(each.get() == kNoError);
}

}  // namespace maskforge::test
