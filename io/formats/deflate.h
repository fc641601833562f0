// Compression. ISA-L inflates, at two to three times the speed of zlib, which does the rest.
#pragma once

#include <memory>

#include "base/basics.h"

struct inflate_state;

namespace maskforge {

// No stream grows by more than this factor when it is inflated.
constexpr i64 kMaxInflation = 1032;

enum class Wrapper { none, gzip };

bool is_gzip(ByteView file);

// Refuses a stream whose last blocks show that it was cut off, in a time that does not depend on
// its length. What passes may still turn out to be cut when it is inflated.
void check_stream_end(ByteView input, Wrapper wrapper);

class Inflater {
 public:
  Inflater(ByteView input, Wrapper wrapper);

  // Returns how much of `buffer` was filled: all of it, except at the end.
  i64 read(std::span<std::uint8_t> buffer);

  ByteView unread() const { return input_; }

 private:
  void start_member();

  std::shared_ptr<inflate_state> state_;
  ByteView input_;
  Wrapper wrapper_;
  bool ended_ = false;
};

Bytes deflated(ByteView data, Wrapper wrapper);

// `before` is the checksum of all that came before `data`.
u32 crc32_of(ByteView data, u32 before = 0);

}  // namespace maskforge
