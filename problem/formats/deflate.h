// Compression, by zlib.
#pragma once

#include <memory>

#include "problem/basics.h"

struct z_stream_s;

namespace maskforge {

// No stream grows by more than this factor when it is inflated.
constexpr i64 kMaxInflation = 1032;

enum class Wrapper { none, gzip };

bool is_gzip(ByteView file);

class Inflater {
 public:
  Inflater(ByteView input, Wrapper wrapper);

  // Returns how much of `buffer` was filled: all of it, except at the end.
  i64 read(std::span<std::uint8_t> buffer);

  ByteView unread() const { return input_; }

 private:
  std::shared_ptr<z_stream_s> stream_;
  ByteView input_;
  Wrapper wrapper_;
  bool ended_ = false;
};

Bytes deflated(ByteView data, Wrapper wrapper);

u32 crc32_of(ByteView data);

}  // namespace maskforge
