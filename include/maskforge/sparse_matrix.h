#pragma once

#include <cstdint>
#include <filesystem>
#include <memory>
#include <optional>
#include <vector>

#include "maskforge/export.h"
#include "maskforge/linear.h"
#include "maskforge/mask.h"

namespace maskforge {

// A mask with its values, in host memory. It never changes, and copies share their data.
class MASKFORGE_API SparseMatrix {
 public:
  // Copies from host memory.
  SparseMatrix(const Mask& mask, const Values& values);

  // Reads what Mask::load reads. The type is `dtype`, else the file's if it is floating-point, else
  // f32, or f64 for integers that f32 would round. The entries of a bare pattern are 1.
  static SparseMatrix load(const std::filesystem::path& file, const LoadOptions& options = {},
                           std::optional<DType> dtype = {});

  // As for Mask. The parts must have one type.
  static SparseMatrix concat(const std::vector<SparseMatrix>& parts, Axis axis);
  SparseMatrix slice(Axis axis, Range range) const;

  // Keeps the round(density x all blocks) blocks of the largest Frobenius norm, but none that is
  // all zeros. Among equals, the earlier one stays.
  SparseMatrix prune(double density) const;

  const Mask& mask() const;
  // BSR values, as LinearLayer::pack takes them. They live as long as this matrix or a copy.
  Values values() const;

 private:
  struct Data;
  explicit SparseMatrix(std::shared_ptr<const Data> data);
  std::shared_ptr<const Data> data_;
};

}  // namespace maskforge
