#include "base/limits.h"

namespace maskforge {

void check_extent(std::string_view what, Shape extent) {
  if (extent.rows < 1 || extent.cols < 1 || extent.rows > kMaxDimension ||
      extent.cols > kMaxDimension) {
    refuse("the {} is {}, but each side must be from 1 to {}", what, to_string(extent),
           kMaxDimension);
  }
}

void check_blocks(i64 blocks) {
  if (blocks > kMaxBlocks) refuse("the mask has {} blocks; the limit is {}", blocks, kMaxBlocks);
}

void check_stored_values(i64 blocks, Shape block) {
  check_blocks(blocks);
  if (blocks > kMaxStoredValues / (block.rows * block.cols)) {
    refuse("{} blocks of {} hold more values than the limit of {}", blocks, to_string(block),
           kMaxStoredValues);
  }
}

void check_share(std::string_view what, double share) {
  if (!(share >= 0 && share <= 1)) refuse("the {} is {}, but must be from 0 to 1", what, share);
}

void check_entries(i64 entries) {
  if (entries > kMaxEntries) refuse("{} entries are over the limit of {}", entries, kMaxEntries);
}

void check_written_entries(i64 entries, i64 limit) {
  if (entries <= limit) return;
  refuse("a file of {} entries is over the limit of {}; write one entry per block as a grid{}",
         entries, limit, limit == kMaxWrittenEntries ? ", or a sparse format" : "");
}

}  // namespace maskforge
