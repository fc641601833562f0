// Seeded problems, and the check of a product on any device.
#pragma once

#include "maskforge/linear.h"
#include "problem/ops/linear.h"
#include "runtime/device.h"
#include "support/families.h"

namespace maskforge::test {

// What the checks below return for a right result. Comparing with it prints any other.
inline const std::string kNoError;

template <class T>
T pick(Random& random, std::initializer_list<T> values) {
  return values.begin()[random.below(std::ssize(values))];
}

// Empty, full, uniform or skewed.
Mask random_mask(Shape shape, Shape block, Random& random);

// Small, with ragged edges, and with empty, full and skewed rows. Unless it is `irregular`, its
// type and most often its blocks suit tensor cores.
std::shared_ptr<const Linear> random_linear(bool irregular, Random& random);
// Either kind, at any tuning point.
Problem draw_linear(Random& random);
const Linear& linear_of(const Problem& problem);

std::string describe(const Linear& operation);

// How X, the bias, the residual and Y lie in memory, in elements.
struct Placement {
  i64 offset = 0;   // from an aligned address
  i64 padding = 0;  // after each row
  bool residual_in_y = false;
  std::vector<i32> ends = {};  // of the experts' runs, in place of the test case's own
};

constexpr std::uint8_t kNan = 0xff;
constexpr std::uint8_t kGuard = 0x5a;

// Rows from a repeating pattern, in a device's memory that is otherwise all `filler`.
class PlacedMatrix {
 public:
  PlacedMatrix(const Device& device, const Bytes& pattern, Shape shape, i64 element_bytes,
               const Placement& placement, std::uint8_t filler);

  void* data() const { return static_cast<char*>(memory_.get()) + start_; }
  // These two wait for the device. The filler must have been kGuard.
  Bytes image(const Device& device) const;
  std::string error(const Device& device, const TestOutput& expected) const;

 private:
  i64 rows_;
  i64 row_bytes_;
  i64 stride_bytes_;
  i64 start_;
  i64 size_;
  Memory memory_;
};

// A linear test case on a device. Inputs lie among NaNs, and Y among guard bytes.
class PlacedProduct {
 public:
  PlacedProduct(const Device& device, const Linear& operation, i64 batch,
                const Placement& placement = {});

  Call call(Layout layout);  // for a plan
  Weights pack(const LinearLayer& layer) const;
  LinearOperands operands(const Weights& weights) const;

  // Waits for the device. Returns what is wrong with Y or its surroundings, or "".
  std::string error() const;
  Bytes output() const;

 private:
  const Device& device_;
  const Linear& operation_;
  TestCase test_;
  std::map<int, PlacedMatrix> matrices_;
  Memory weights_;
};

// Runs a program at one batch, and returns what is wrong, or "".
std::string product_error(const Device& device, const Linear& operation, const Program& program,
                          i64 batch, const Placement& placement = {});
std::string product_error(const Device& device, const Linear& operation, const LinearLayer& layer,
                          i64 batch, const Placement& placement = {});

// The same for any test case. Inputs lie among NaNs, and all that is written among guard bytes.
std::string placed_error(const Device& device, TestCase test, const Program& program);

Program compile(const Device& device, const Problem& problem, const Config& config,
                Binding binding);

LinearOptions options_of(const Linear& operation, std::vector<i64> batches);

}  // namespace maskforge::test
