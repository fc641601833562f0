// The part of the ZIP format that NumPy uses: stored or deflated members, and ZIP64.
#pragma once

#include <map>

#include "problem/basics.h"

namespace maskforge {

bool is_zip(ByteView file);

// A view of a file's bytes.
struct ZipMember {
  ByteView packed;
  bool deflated = false;
  i64 size = 0;
  u32 crc = 0;

  // Up to `count` bytes. Memory follows what is really there, not what the directory promises.
  Bytes read_start(i64 count) const;
  // Checks size and checksum.
  Bytes read() const;
};

using ZipDirectory = std::map<std::string, ZipMember, std::less<>>;

ZipDirectory parse_zip(ByteView file);

Bytes format_zip(const std::map<std::string, Bytes>& members);

}  // namespace maskforge
