#pragma once

#include "generator/cpu/ir/ir.h"
#include "problem/target.h"

namespace maskforge::cpu {

// How a type is held in memory, and summed in registers, on one architecture.
class Elements {
 public:
  Elements(DType dtype, const CpuArchitecture& architecture)
      : dtype_(dtype), architecture_(architecture) {}

  Scalar stored() const { return is_short() ? Scalar::i16 : accumulator(); }
  Scalar accumulator() const { return dtype_ == DType::f64 ? Scalar::f64 : Scalar::f32; }
  bool is_short() const { return dtype_ == DType::f16 || dtype_ == DType::bf16; }
  // Of accumulators in one register.
  int lanes() const { return architecture_.vector_bytes / size_of(accumulator()); }

  // `count` elements in the accumulators' type, filled up with zeros to `lanes`.
  Value load(const Pointer& from, int count, int lanes) const;
  Value load(const Pointer& from, int count) const { return load(from, count, count); }
  // Rounds to nearest even.
  void store(const Pointer& to, const Value& acc) const;
  // The same conversions without memory. `rounded` does both.
  Value decode(const Value& stored) const;
  Value encode(const Value& acc) const;
  Value rounded(const Value& acc) const { return decode(encode(acc)); }
  // Copies elements to memory in the accumulators' type.
  void widen(const Pointer& from, const Pointer& to, i64 count) const;

 private:
  DType dtype_;
  CpuArchitecture architecture_;
};

// Touches exactly `count` elements, and fills them up with zeros to `lanes`.
Value load_first(const Pointer& from, int count, int lanes, const CpuArchitecture& architecture);

// Between vectors of bytes and of f32. Rounding is to nearest even, and saturates.
Value from_e4m3(const Value& codes, const CpuArchitecture& architecture);
Value to_e4m3(const Value& reals);

}  // namespace maskforge::cpu
