#pragma once

#include <concepts>
#include <cstdint>
#include <filesystem>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "maskforge/export.h"
#include "maskforge/types.h"

namespace maskforge {

// A std::optional that can also be written as {rows, cols}.
struct OptionalShape : std::optional<Shape> {
  constexpr OptionalShape() = default;
  constexpr OptionalShape(std::int64_t rows, std::int64_t cols) : optional(Shape{rows, cols}) {}
  constexpr OptionalShape(Shape shape) : optional(shape) {}
  constexpr OptionalShape(std::optional<Shape> shape) : optional(shape) {}
  constexpr OptionalShape(std::nullopt_t /*none*/) {}

  // A template, so that comparisons with other types stay those of std::optional.
  template <std::same_as<OptionalShape> Other>
  constexpr bool operator==(const Other& other) const {
    return static_cast<const optional&>(*this) == static_cast<const optional&>(other);
  }
};

struct LoadOptions {
  OptionalShape block = {};  // if absent: a BSR file's own, else detected
  bool grid = false;         // each entry of the file stands for a whole block
  bool transpose = false;    // the file is inputs x outputs; `block` describes the result
};

// Elements from `begin` up to, but without, `end`.
struct Range {
  std::int64_t begin = 0;
  std::int64_t end = 0;

  bool operator==(const Range&) const = default;
};

// Rows are outputs, and columns are inputs.
enum class Axis { rows, cols };

// Which blocks of a matrix are stored. Edge blocks may be ragged. A mask never changes, and copies
// share their data.
class MASKFORGE_API Mask {
 public:
  // `row_start` and `columns` are BSR's `indptr` and `indices`; each row's columns must ascend.
  Mask(Shape shape, Shape block, std::vector<std::int64_t> row_start,
       std::vector<std::int32_t> columns);

  // Reads .npy, .npz, Matrix Market, .smtx, a text grid, or a checkpoint's tensor as FILE:NAME.
  static Mask load(const std::filesystem::path& file, const LoadOptions& options = {});

  // Joins masks of one block shape: Axis::rows puts each below the one before. Along the axis, only
  // the last may have a ragged edge.
  static Mask concat(const std::vector<Mask>& parts, Axis axis);

  // Both ends of the range must be at a block's edge, or at the mask's.
  Mask slice(Axis axis, Range range) const;

  Shape shape() const;
  Shape block() const;
  Shape grid() const;           // block rows and block columns
  std::int64_t blocks() const;  // stored
  double density() const;       // stored blocks over all blocks

  std::span<const std::int64_t> row_start() const;
  std::span<const std::int32_t> columns() const;
  std::span<const std::int32_t> columns(std::int64_t block_row) const;

  // 32 hex digits over shape, block and pattern, the same on every machine and in every release.
  const std::string& hash() const;

 private:
  struct Data;
  std::shared_ptr<const Data> data_;
};

}  // namespace maskforge
