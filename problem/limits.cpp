#include "problem/limits.h"

namespace maskforge {

void check_extent(std::string_view what, Shape extent) {
  if (extent.rows < 1 || extent.cols < 1 || extent.rows > kMaxDimension ||
      extent.cols > kMaxDimension) {
    refuse("the {} is {}, but each side must be from 1 to {}", what, to_string(extent),
           kMaxDimension);
  }
}

void check_stored_blocks(i64 blocks, Shape block) {
  if (blocks > kMaxBlocks) refuse("the mask has {} blocks; the limit is {}", blocks, kMaxBlocks);
  if (blocks > kMaxStoredValues / (block.rows * block.cols)) {
    refuse("{} blocks of {} hold more values than the limit of {}", blocks, to_string(block),
           kMaxStoredValues);
  }
}

}  // namespace maskforge
