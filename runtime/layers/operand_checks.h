#pragma once

#include "maskforge/layer.h"
#include "runtime/device.h"

namespace maskforge {

constexpr i64 kMemoryAlignment = 256;  // of workspaces and packed weights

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
  OperandChecks(std::string_view verb, const Device& device) : verb_(verb), device_(device) {}

  i64 batch(i64 value) const;
  i64 stride(std::string_view name, std::optional<i64> given, i64 length, i64 least) const;
  void absent(std::string_view name, const void* start) const;
  void pointer(std::string_view name, const void* start, i64 alignment) const;
  Region matrix(std::string_view name, const void* start, Shape shape, i64 stride,
                DType dtype) const;
  Region matrix(std::string_view name, const void* start, Shape shape, i64 stride,
                i64 size) const;  // of an element
  void apart(std::string_view output, const Region& a, std::string_view input,
             const Region& b) const;
  void* workspace(const Workspace& given, i64 bytes) const;

 private:
  std::string_view verb_;
  const Device& device_;
};

}  // namespace maskforge
