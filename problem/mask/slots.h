// Where the caller's values hold a mask's blocks. A slot holds one block.
#pragma once

#include "base/basics.h"

namespace maskforge {

class Slots {
 public:
  // The blocks come first, in BSR order.
  Slots(i64 blocks, i64 capacity);
  // Refuses slots that repeat or lie outside the capacity.
  Slots(std::span<const i32> taken, i64 capacity);

  i64 capacity() const { return std::ssize(all_); }
  // Of each block, in BSR order.
  std::span<const i32> taken() const { return all().first(blocks_); }
  // Those, and then the spare ones, ascending.
  std::span<const i32> all() const { return all_; }

 private:
  i64 blocks_;
  std::vector<i32> all_;
};

}  // namespace maskforge
