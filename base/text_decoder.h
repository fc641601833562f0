// Where bytes become text, for every reader: one call of iconv.
#pragma once

#include <memory>

#include "base/basics.h"

namespace maskforge {

// Converts to UTF-8, a chunk at a time, and drops a byte-order mark.
class TextDecoder {
 public:
  // `encoding` is a name that iconv knows.
  explicit TextDecoder(const char* encoding);

  // Returns the text up to the first byte that is no whole, valid character. The rest is kept for
  // the next call, which refuses it if it still is none. An empty chunk ends the input.
  std::string decode(std::string_view chunk);

 private:
  const char* encoding_;
  std::shared_ptr<void> converter_;
  std::string rest_;
  bool at_start_ = true;
};

// UTF-16 if the bytes start with its byte-order mark, else UTF-8.
const char* marked_encoding(std::string_view start);

// A whole text at once. A refusal names the line.
std::string decode_text(std::string_view bytes, const char* encoding = "UTF-8");

}  // namespace maskforge
