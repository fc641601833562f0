#include "base/hash.h"

#define XXH_INLINE_ALL
#include <xxhash.h>

namespace maskforge {

std::string hash_bytes(ByteView bytes) {
  const XXH128_hash_t hash = XXH3_128bits(bytes.data(), bytes.size());
  return fmt::format("{:016x}{:016x}", hash.high64, hash.low64);
}

std::string hash_parts(std::initializer_list<std::string_view> parts) {
  std::string hashes;
  for (const std::string_view part : parts) hashes += hash_bytes(bytes_of(part));
  return hash_bytes(bytes_of(hashes));
}

}  // namespace maskforge
