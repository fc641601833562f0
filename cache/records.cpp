#include "cache/records.h"

#include "base/hash.h"

namespace maskforge {

Key Key::of(const Problem& problem, const Target& target) {
  const Operation& operation = *problem.operation;
  return {hash_of(operation.masks()),
          operation.name(),
          operation.parameters(),
          target.arch,
          target.device,
          target.processors,
          problem.batch};
}

std::string Key::hash_of(std::span<const Mask> masks) {
  std::string hashes;
  for (const Mask& mask : masks) hashes += mask.hash();
  return masks.size() == 1 ? hashes : hash_bytes(bytes_of(hashes));
}

bool Key::is_for(const Target& target) const {
  return arch == target.arch && device == target.device && processors == target.processors;
}

bool Key::is_for_energy() const {
  return parameters.find(R"("objective":"energy")") != std::string::npos;
}

bool Key::stands_in_for(const Key& other) const {
  return device.empty() && mask_hash == other.mask_hash && operation == other.operation &&
         parameters == other.parameters && arch == other.arch && batch == other.batch;
}

bool Key::differs_only_in_cores(const Key& other) const {
  Key alike = other;
  alike.processors = processors;
  return !arch.starts_with("sm_") && processors != other.processors && alike == *this;
}

std::string Key::device_text() const {
  return printable(fmt::format("{} ({}, {} {})", device.empty() ? "any device" : device, arch,
                               processors, arch.starts_with("sm_") ? "SMs" : "cores"));
}

std::string Key::text(std::span<const std::string> names) const {
  const std::string mask = "mask " + printable(mask_hash.substr(0, 8));
  return fmt::format("{} at batch {} on {}",
                     names.empty() ? mask : fmt::format("{} ({})", excerpt(names[0]), mask), batch,
                     device_text());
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
  compare("device", device, other.device.empty() && !device.empty() ? "any" : other.device);
  compare(arch.starts_with("sm_") ? "SM count" : "core count", processors, other.processors);
  compare("batch", batch, other.batch);
  return found;
}

}  // namespace maskforge
