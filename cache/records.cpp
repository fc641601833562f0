#include "cache/records.h"

#include "problem/hash.h"

namespace maskforge {

Key Key::of(const Problem& problem, const Target& target) {
  const Operation& operation = *problem.operation;
  const std::vector<Mask> masks = operation.masks();
  std::string hashes;
  for (const Mask& mask : masks) hashes += mask.hash();
  return {masks.size() == 1 ? hashes : hash_bytes(bytes_of(hashes)),
          operation.name(),
          operation.parameters(),
          target.arch,
          target.device,
          target.processors,
          problem.batch};
}

std::vector<std::string> Key::differences(const Key& other) const {
  std::vector<std::string> found;
  const auto compare = [&](std::string_view name, const auto& ours, const auto& theirs) {
    if (ours != theirs)
      found.push_back(printable(fmt::format("{} {}, not {}", name, theirs, ours)));
  };
  compare("mask", mask_hash, other.mask_hash);
  compare("operation", operation, other.operation);
  compare("parameters", parameters, other.parameters);
  compare("architecture", arch, other.arch);
  compare("device", device, other.device);
  compare(arch.starts_with("sm_") ? "SM count" : "core count", processors, other.processors);
  compare("batch", batch, other.batch);
  return found;
}

}  // namespace maskforge
