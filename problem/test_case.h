// Inputs with a known result. Operands are a short pattern, repeated: the reference then costs the
// same at any batch, and yet every output is checked.
#pragma once

#include <functional>
#include <optional>

#include "problem/call.h"
#include "problem/weights/layout.h"

namespace maskforge {

struct TestInput {
  int buffer = 0;
  Bytes pattern;
  i64 bytes = 0;  // in all
};

struct TestOutput {
  int buffer = 0;
  DType dtype = DType::f32;
  std::vector<double> expected;   // the pattern
  std::vector<double> tolerance;  // for each element of it; if negative, it is not checked
  i64 elements = 0;               // in all
  // For an output that does not simply repeat. Its row i is row sources[i % sources.size()] of the
  // pattern, whose rows have `distinct` elements, which repeat.
  struct Rows {
    i64 length = 0;
    i64 distinct = 0;
    std::vector<i32> sources;
  };
  std::optional<Rows> rows = {};
  bool is_fp8 = false;  // e4m3, whatever `dtype` says
  bool is_i32 = false;  // in place of f32

  i64 bytes() const;

  // Describes the first element that is out of bounds, if any.
  std::optional<std::string> first_error(ByteView actual) const;
};

struct TestCase {
  Call call;  // with its scalars set
  std::vector<TestInput> inputs;
  std::vector<TestOutput> outputs;
  std::function<TestInput(Layout)> weights;  // empty if the operation reads none
};

}  // namespace maskforge
