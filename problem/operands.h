// The operands of a launch by name, and the checks that operations make of them.
#pragma once

#include <limits>

#include "problem/call.h"

namespace maskforge {

// In a Call that is yet to be checked: a scalar that the caller left to its default.
constexpr i64 kUnset = std::numeric_limits<i64>::min() + 1;

struct Operand {
  enum Kind { buffer, scalar, optional_scalar };  // if left out: null, 0 and kUnset

  std::string name;
  Kind kind;
  int slot;
};

// A matrix in memory, measured in bytes.
struct Region {
  i64 start;
  i64 rows;
  i64 row_bytes;
  i64 stride;

  i64 end() const { return start + (rows - 1) * stride + row_bytes; }
  bool operator==(const Region&) const = default;
};

// Exact for equal strides, as when both are slices of one wider matrix, and for packed rows.
// Interleavings of unequal strides are the caller's to get right.
bool overlap(const Region& a, const Region& b);

// Refuses what a launch cannot use. The function's name and the operands' are for the messages.
class OperandChecks {
 public:
  OperandChecks(std::string_view function, bool is_on_host) : verb(function), on_host(is_on_host) {}

  i64 batch(i64 value) const;
  i64 stride(std::string_view name, i64 given, i64 length, i64 min) const;
  void absent(std::string_view name, const void* start) const;
  void pointer(std::string_view name, const void* start, i64 alignment) const;
  Region matrix(std::string_view name, const void* start, Shape shape, i64 stride,
                DType dtype) const;
  Region matrix(std::string_view name, const void* start, Shape shape, i64 stride,
                i64 size) const;  // of an element
  void apart(std::string_view output, const Region& a, std::string_view input,
             const Region& b) const;
  // BSR values, as one row.
  Region values(std::string_view name, const void* start, i64 blocks, Shape block,
                DType dtype) const;

  const std::string_view verb;
  const bool on_host;

 protected:
  ~OperandChecks() = default;
  // Refuses memory that the device's kernels cannot reach.
  virtual void place(std::string_view name, const void* start) const = 0;
};

}  // namespace maskforge
