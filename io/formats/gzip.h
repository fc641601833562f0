// The gzip format, through zlib.
#pragma once

#include <memory>

#include "base/basics.h"

struct z_stream_s;  // NOLINT(readability-identifier-naming): zlib names it

namespace maskforge {

// No deflate stream grows by more than this factor when it is inflated.
constexpr i64 kMaxInflation = 1032;

bool is_gzip(ByteView file);

// Reads all members of a file, which may be padded with zeros. Refuses a cut or damaged one.
class GzipReader {
 public:
  explicit GzipReader(ByteView file);

  // Returns how much of `buffer` was filled: all of it, except at the end.
  i64 read(std::span<std::uint8_t> buffer);

  ByteView unread() const { return input_; }

 private:
  void end_member();

  std::shared_ptr<z_stream_s> stream_;
  ByteView input_;
  bool ended_ = false;
};

Bytes format_gzip(ByteView data);

}  // namespace maskforge
