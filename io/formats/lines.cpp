#include "io/formats/lines.h"

#include <algorithm>

#include "base/limits.h"

namespace maskforge {
namespace {

constexpr i64 kChunkBytes = i64{1} << 18;

}  // namespace

Lines::Lines(ByteView file, const MappedFile* mapping)
    : file_(file), mapping_(mapping), unread_(file) {
  if (is_gzip(file)) gzip_.emplace(file);
}

void Lines::verify() const {
  if (!gzip_) return;
  Lines all = restarted();
  while (!all.read_chunk().empty()) continue;
}

std::string Lines::read_chunk() {
  std::string chunk;
  std::size_t used = 0;
  if (gzip_) {
    chunk.resize(kChunkBytes);
    chunk.resize(gzip_->read({reinterpret_cast<std::uint8_t*>(chunk.data()), chunk.size()}));
    used = unread_.size() - gzip_->unread().size();
  } else {
    chunk = text_of(unread_).substr(0, kChunkBytes);
    used = chunk.size();
  }
  if (mapping_ != nullptr && used > 0) mapping_->release(unread_.first(used));
  unread_ = unread_.subspan(used);
  return chunk;
}

std::string Lines::decode(std::string_view chunk) {
  if (!decoder_) decoder_.emplace(marked_encoding(chunk));
  std::string text =
      naming(fmt::format("line {}", unfinished_line()), [&] { return decoder_->decode(chunk); });
  if (text.find('\0') != std::string::npos) {
    refuse(
        "this is neither a .npy file nor a text grid, nor another known format: it has zero bytes; "
        "if it is text, save it as UTF-8");
  }
  return text;
}

void Lines::unify_line_ends(std::string& text) {
  if (!after_return_ && text.find('\r') == std::string::npos) return;
  std::size_t kept = 0;
  for (const char letter : text) {
    if (letter != '\n' || !after_return_) text[kept++] = letter == '\r' ? '\n' : letter;
    after_return_ = letter == '\r';
  }
  text.resize(kept);
}

bool Lines::refill() {
  const std::string chunk = read_chunk();
  std::string text = decode(chunk);
  if (chunk.empty()) return false;
  unify_line_ends(text);
  buffer_.erase(0, std::exchange(start_, 0));
  if (std::ssize(buffer_) > kMaxLineBytes) {
    refuse("line {} is over the limit of {} bytes", unfinished_line(), kMaxLineBytes);
  }
  buffer_ += text;
  return true;
}

std::optional<std::size_t> Lines::find_end() {
  std::size_t end = buffer_.find('\n', start_);
  for (bool may_cut = in_fragments_; end == std::string::npos;) {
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
      ends_in_word_ = static_cast<unsigned char>(buffer_.back()) > ' ';
      buffer_ += '\n';
    }
    end = buffer_.find('\n', start_ + searched);
  }
  return end;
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
