// ZIP archives as NumPy writes them, with stored or deflated members, through libzip.
#pragma once

#include <map>

#include "base/files.h"

namespace maskforge {

bool is_zip(ByteView file);

// A view of a file's bytes. The members of one archive serve one thread at a time.
struct ZipMember {
  struct Archive;

  std::shared_ptr<Archive> archive;
  i64 index = 0;
  i64 size = 0;

  // Checks size and checksum in a small buffer, so that a false promise costs no memory.
  void verify() const;

  // Up to `count` bytes, unchecked. Their memory is taken at once, so verify before reading many.
  Bytes read(i64 count) const;
};

using ZipDirectory = std::map<std::string, ZipMember, std::less<>>;

// `mapping` is that of `file`, if its pages are to be given back once they are read.
ZipDirectory parse_zip(ByteView file, const MappedFile* mapping = nullptr);

// Takes one member or more.
Bytes format_zip(const std::map<std::string, Bytes>& members);

}  // namespace maskforge
