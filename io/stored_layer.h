// A block-sparse layer as several tensors of a checkpoint. docs/models.md describes them for users.
#pragma once

#include "io/checkpoint.h"

namespace maskforge {

class StoredLayer {
 public:
  // The layer whose values are `entry`, if they are. Refuses tensors that do not fit each other.
  static std::optional<StoredLayer> of(const Checkpoint& checkpoint,
                                       const Checkpoint::Entry& entry);

  // Whether the entry is one of the tensors that go with some layer's values.
  static bool is_companion(const Checkpoint& checkpoint, const Checkpoint::Entry& entry);

  const Mask& mask() const { return mask_; }

  // Every element of the stored blocks, zero or not, times its block's gate.
  Matrix to_matrix(Content content) const;

 private:
  StoredLayer(const Checkpoint::Entry& values, const Checkpoint::Entry* gates, Mask mask,
              std::vector<i32> slots)
      : values_(&values), gates_(gates), mask_(std::move(mask)), slots_(std::move(slots)) {}

  const Checkpoint::Entry* values_;
  const Checkpoint::Entry* gates_;  // null if there are none
  Mask mask_;
  std::vector<i32> slots_;  // where the values and the gates have each of its blocks
};

}  // namespace maskforge
