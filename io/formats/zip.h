// The part of the ZIP format that NumPy uses: stored or deflated members, and ZIP64.
#pragma once

#include <map>
#include <stop_token>

#include "base/files.h"

namespace maskforge {

bool is_zip(ByteView file);

// A view of a file's bytes.
struct ZipMember {
  ByteView packed;
  bool deflated = false;
  i64 size = 0;
  u32 crc = 0;
  const MappedFile* mapping = nullptr;  // of `packed`, if its pages are to be given back

  // Refuses compressed data that is plainly cut off, without inflating it.
  void check_end() const;
  // Checks size and checksum in a small buffer, so that a false promise costs no memory. Once it
  // is told to stop, it returns with the rest unchecked.
  void verify(const std::stop_token& stop = {}) const;

  // Up to `count` bytes, unchecked. Their memory is taken at once, so verify before reading many.
  Bytes read(i64 count) const;
};

using ZipDirectory = std::map<std::string, ZipMember, std::less<>>;

ZipDirectory parse_zip(ByteView file, const MappedFile* mapping = nullptr);

Bytes format_zip(const std::map<std::string, Bytes>& members);

}  // namespace maskforge
