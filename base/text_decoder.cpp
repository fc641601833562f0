#include "base/text_decoder.h"

#include <iconv.h>

#include <algorithm>
#include <cerrno>

#include "base/files.h"

namespace maskforge {

TextDecoder::TextDecoder(const char* encoding) : encoding_(encoding) {
  iconv_t converter = iconv_open("UTF-8", encoding);
  if (reinterpret_cast<std::intptr_t>(converter) == -1) {
    fail("this system's iconv cannot read {}: {}", encoding, system_error_text());
  }
  converter_ = {converter, iconv_close};
}

std::string TextDecoder::decode(std::string_view chunk) {
  constexpr std::string_view kByteOrderMark = "\xef\xbb\xbf";
  rest_ += chunk;
  if (rest_.empty()) return {};
  // Text grows by half at most, from two bytes of UTF-16 to three.
  std::string text(rest_.size() + rest_.size() / 2, '\0');
  char* in = rest_.data();
  char* out = text.data();
  std::size_t in_left = rest_.size();
  std::size_t out_left = text.size();
  iconv(converter_.get(), &in, &in_left, &out, &out_left);
  if (in_left == rest_.size() && (errno == EILSEQ || chunk.empty())) {
    if (errno != EILSEQ) refuse("the {} text is cut short inside a character", encoding_);
    refuse("the byte 0x{:02x} is not valid {}; if this is text, save it as UTF-8",
           static_cast<std::uint8_t>(rest_[0]), encoding_);
  }
  rest_.erase(0, rest_.size() - in_left);
  text.resize(text.size() - out_left);
  if (!text.empty() && std::exchange(at_start_, false) && text.starts_with(kByteOrderMark)) {
    text.erase(0, kByteOrderMark.size());
  }
  return text;
}

const char* marked_encoding(std::string_view start) {
  if (start.starts_with("\xff\xfe")) return "UTF-16LE";
  return start.starts_with("\xfe\xff") ? "UTF-16BE" : "UTF-8";
}

std::string decode_text(std::string_view bytes, const char* encoding) {
  TextDecoder decoder(encoding);
  std::string text = decoder.decode(bytes);
  naming(fmt::format("line {}", 1 + std::ranges::count(text, '\n')), [&] { decoder.decode({}); });
  return text;
}

}  // namespace maskforge
