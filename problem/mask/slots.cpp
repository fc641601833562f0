#include "problem/mask/slots.h"

#include <algorithm>
#include <numeric>

namespace maskforge {

Slots::Slots(i64 blocks, i64 capacity) : blocks_(blocks), all_(capacity) {
  std::iota(all_.begin(), all_.end(), 0);
}

Slots::Slots(std::span<const i32> taken, i64 capacity)
    : blocks_(std::ssize(taken)), all_(taken.begin(), taken.end()) {
  std::vector<bool> is_taken(capacity);
  for (i64 block = 0; block < blocks_; ++block) {
    const i32 slot = taken[block];
    if (slot < 0 || slot >= capacity) {
      refuse("block {} has slot {}, but the layer's slots are from 0 to {}", block, slot,
             capacity - 1);
    }
    if (is_taken[slot]) {
      refuse("blocks {} and {} both have slot {}; give each block its own",
             std::ranges::find(taken, slot) - taken.begin(), block, slot);
    }
    is_taken[slot] = true;
  }
  for (i32 slot = 0; slot < capacity; ++slot) {
    if (!is_taken[slot]) all_.push_back(slot);
  }
}

}  // namespace maskforge
