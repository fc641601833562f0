#include "io/formats/lines.h"

#include <algorithm>

#include "base/limits.h"

namespace maskforge {
namespace {

constexpr i64 kChunkBytes = i64{1} << 18;

// Only ASCII has a meaning in these formats, so any other letter may become '?'.
std::string narrowed(std::string_view utf16, bool big_endian) {
  if (utf16.size() % 2 != 0) refuse("the UTF-16 text is cut short");
  std::string text;
  for (std::size_t i = 0; i < utf16.size(); i += 2) {
    const char low = utf16[big_endian ? i + 1 : i];
    const char high = utf16[big_endian ? i : i + 1];
    text += high == 0 && (low & 0x80) == 0 ? low : '?';
  }
  return text;
}

}  // namespace

Lines::Lines(ByteView file, const MappedFile* mapping) : Lines(file, mapping, is_gzip(file)) {
  if (inflater_) check_stream_end(file, Wrapper::gzip);
}

Lines::Lines(ByteView file, const MappedFile* mapping, bool gzipped)
    : file_(file), mapping_(mapping), unread_(file) {
  if (gzipped) inflater_.emplace(file, Wrapper::gzip);
}

std::string Lines::read_chunk() {
  std::string chunk;
  std::size_t used = 0;
  if (inflater_) {
    chunk.resize(kChunkBytes);
    chunk.resize(inflater_->read({reinterpret_cast<std::uint8_t*>(chunk.data()), chunk.size()}));
    used = unread_.size() - inflater_->unread().size();
  } else {
    chunk = text_of(unread_).substr(0, kChunkBytes);
    used = chunk.size();
  }
  if (mapping_ != nullptr && used > 0) mapping_->release(unread_.first(used));
  unread_ = unread_.subspan(used);
  return chunk;
}

void Lines::decode(std::string& chunk) {
  if (encoding_ == Encoding::unknown) {
    encoding_ = chunk.starts_with("\xff\xfe")   ? Encoding::utf16_little
                : chunk.starts_with("\xfe\xff") ? Encoding::utf16_big
                                                : Encoding::utf8;
    chunk.erase(0, encoding_ != Encoding::utf8 ? 2 : chunk.starts_with("\xef\xbb\xbf") ? 3 : 0);
  }
  if (encoding_ != Encoding::utf8) chunk = narrowed(chunk, encoding_ == Encoding::utf16_big);
  if (chunk.find('\0') != std::string::npos) {
    refuse(
        "this is neither a .npy file nor a text grid, nor another known format: it has zero bytes");
  }
  if (!after_return_ && chunk.find('\r') == std::string::npos) return;
  std::size_t kept = 0;
  for (const char letter : chunk) {
    if (letter != '\n' || !after_return_) chunk[kept++] = letter == '\r' ? '\n' : letter;
    after_return_ = letter == '\r';
  }
  chunk.resize(kept);
}

bool Lines::refill() {
  std::string chunk = read_chunk();
  if (chunk.empty()) return false;
  decode(chunk);
  buffer_.erase(0, std::exchange(start_, 0));
  if (std::ssize(buffer_) > kMaxLineBytes) {
    refuse("line {} is over the limit of {} bytes", number_ + (inside_line_ ? 0 : 1),
           kMaxLineBytes);
  }
  buffer_ += chunk;
  return true;
}

std::optional<std::size_t> Lines::find_end() {
  std::size_t end = buffer_.find('\n', start_);
  for (bool may_cut = in_pieces_; end == std::string::npos;) {
    const std::size_t searched = buffer_.size() - start_;
    if (may_cut && searched >= kChunkBytes) {
      const std::string_view held = std::string_view(buffer_).substr(start_);
      const std::size_t space = held.rfind(' ');
      may_cut = space != std::string::npos && held.find('%') == std::string::npos &&
                held.find('#') == std::string::npos;
      if (may_cut) return start_ + space;
    }
    if (!refill()) {
      if (searched == 0) return std::nullopt;
      buffer_ += '\n';
    }
    end = buffer_.find('\n', start_ + searched);
  }
  return end;
}

i64 Lines::skip_numbered(i64 most) {
  // Of a fixed length, and with counts that fit a byte, the inner loop becomes vector code.
  constexpr std::size_t kRun = 128;
  const auto is_numbered = [](char first) {
    return (first >= '0' && first <= '9') | (first == '-');
  };
  if (inside_line_ || !is_numbered(buffer_[start_])) return 0;
  i64 skipped = 0;
  std::size_t end = start_;
  for (; end + kRun < buffer_.size(); end += kRun) {
    const char* const run = &buffer_[end];
    std::uint8_t ends = 0;
    std::uint8_t starts = 0;
    for (std::size_t i = 0; i < kRun; ++i) {
      ends += run[i] == '\n';
      starts += (run[i] == '\n') & is_numbered(run[i + 1]);
    }
    if (starts != ends || skipped + ends > most) break;
    skipped += ends;
  }
  if (skipped > 0) start_ = buffer_.rfind('\n', end - 1) + 1;
  number_ += skipped;
  return skipped;
}

std::optional<std::string_view> Lines::next() {
  while (const std::optional<std::size_t> end = find_end()) {
    std::string_view line(&buffer_[start_], *end - start_);
    start_ = *end + 1;
    if (!std::exchange(inside_line_, buffer_[*end] != '\n')) ++number_;
    constexpr char kDosEndOfFile = '\x1a';
    while (line.ends_with(' ') || line.ends_with('\t') || line.ends_with(kDosEndOfFile)) {
      line.remove_suffix(1);
    }
    if (!line.empty()) return line;
  }
  return std::nullopt;
}

}  // namespace maskforge
