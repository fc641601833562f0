// Text as people save it: plain or gzipped, UTF-8 or UTF-16, with any kind of line end.
#pragma once

#include <optional>

#include "base/files.h"
#include "base/text_decoder.h"
#include "io/formats/gzip.h"

namespace maskforge {

// Holds one line at a time, however large the file is.
class Lines {
 public:
  explicit Lines(ByteView file, const MappedFile* mapping = nullptr);
  explicit Lines(const MappedFile& file) : Lines(file.bytes(), &file) {}

  // A reader of the same text from its start.
  Lines restarted() const { return Lines(file_, mapping_); }

  // Refuses gzipped text that is cut short or damaged, in a pass that keeps nothing.
  void verify() const;

  // The next line that is not blank, without trailing blanks. Valid until the next call.
  std::optional<std::string_view> next();

  // From now on a long line comes in fragments that end between words, with the line's number.
  // One that may hold a comment stays whole.
  void allow_fragments() { in_fragments_ = true; }

  // Of the line that was returned last, from 1.
  i64 number() const { return number_; }

  // The text is no longer than this.
  i64 max_bytes() const { return std::ssize(file_) * (gzip_ ? kMaxInflation : 1); }

  // Whether the line that was returned last ends the text, with no blank or line end after it.
  bool ends_in_word() const { return ends_in_word_; }

  // Runs `action`, and puts the line's number in front of an InputError that it throws.
  template <class Action>
  auto naming_line(Action action) const {
    try {
      return action();
    } catch (const InputError& error) {
      refuse("line {}: {}", number_, error.what());
    }
  }

 private:
  std::string read_chunk();
  std::string decode(std::string_view chunk);
  void unify_line_ends(std::string& text);
  i64 unfinished_line() const { return number_ + (inside_line_ ? 0 : 1); }
  bool refill();
  std::optional<std::size_t> find_end();

  ByteView file_;
  const MappedFile* mapping_;
  ByteView unread_;
  std::optional<GzipReader> gzip_;
  std::optional<TextDecoder> decoder_;
  bool ends_in_word_ = false;
  bool after_return_ = false;
  bool in_fragments_ = false;
  bool inside_line_ = false;
  std::string buffer_;
  std::size_t start_ = 0;
  i64 number_ = 0;
};

}  // namespace maskforge
