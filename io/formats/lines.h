// Text as people save it: plain or gzipped, UTF-8 or UTF-16, with any kind of line end.
#pragma once

#include <optional>

#include "base/files.h"
#include "io/formats/deflate.h"

namespace maskforge {

// Holds one line at a time, however large the file is.
class Lines {
 public:
  explicit Lines(ByteView file, const MappedFile* mapping = nullptr);
  explicit Lines(const MappedFile& file) : Lines(file.bytes(), &file) {}

  // A reader of the same text from its start.
  Lines restarted() const { return {file_, mapping_, inflater_.has_value()}; }

  // The next line that is not blank, without trailing blanks. Valid until the next call.
  std::optional<std::string_view> next();

  // Passes over some of the next lines, up to `most`, and returns how many. They all start with a
  // digit or a minus sign. This is many times as fast as next(), which it needs now and then to go
  // on.
  i64 skip_numbered(i64 most);

  // From now on a long line comes in pieces that end between words, all with the line's number.
  // One that may hold a comment stays whole.
  void allow_pieces() { in_pieces_ = true; }

  // Of the line that was returned last, from 1.
  i64 number() const { return number_; }

  // The text is no longer than this.
  i64 most_bytes() const { return std::ssize(file_) * (inflater_ ? kMaxInflation : 1); }

  // Whether the file has no blank or line end after its last word. Not known if it is gzipped.
  bool ends_in_word() const {
    std::string_view text = text_of(file_);
    if (text.ends_with('\0')) text.remove_suffix(1);  // of UTF-16
    return !inflater_ && !text.empty() && text.back() > ' ';
  }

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
  enum class Encoding { unknown, utf8, utf16_little, utf16_big };

  Lines(ByteView file, const MappedFile* mapping, bool gzipped);

  std::string read_chunk();
  void decode(std::string& chunk);
  bool refill();
  std::optional<std::size_t> find_end();

  ByteView file_;
  const MappedFile* mapping_;
  ByteView unread_;
  std::optional<Inflater> inflater_;
  Encoding encoding_ = Encoding::unknown;
  bool after_return_ = false;
  bool in_pieces_ = false;
  bool inside_line_ = false;
  std::string buffer_;
  std::size_t start_ = 0;
  i64 number_ = 0;
};

}  // namespace maskforge
