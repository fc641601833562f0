// How the CPU families gather a convolution's rows of X while they pack it. They go tap by tap, in
// squares of a vector's length of tokens and of channels, and only where blocks are stored.
#pragma once

#include "generator/cpu/ir/elements.h"
#include "generator/cpu/ir/module.h"
#include "problem/ops/convolution.h"

namespace maskforge::cpu {

class WindowSquares {
 public:
  WindowSquares(const ConvWindow& window, const Elements& elements, Module& module);

  // The next group: the squares that start in a range of W's columns, and that blocks in
  // `block_cols` need.
  void add_group(const Mask& mask, std::span<const i32> block_cols, Range cols);
  void add_tables(Module& module) const;

  // Gets a square's first column of W, and each token's row from there on, which has `count`
  // elements. Squares ascend, and the last of a tap may reach into the next.
  using Body = std::function<void(const Value& col, const std::vector<Pointer>& rows, int count)>;
  // The tokens must lie within the batch.
  void for_each(Routine& f, const Value& group, const Values& tokens, const Body& body) const;

 private:
  ConvWindow window_;
  Elements elements_;
  i64 zeros_;  // in scratch memory: the pixel that stands for the padding
  std::vector<u32> channels_;
  std::vector<u32> starts_{0};  // for each group, of each tap
};

}  // namespace maskforge::cpu
