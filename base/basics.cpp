#include "base/basics.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>

namespace maskforge {

std::string printable(std::string_view text) {
  std::string result;
  for (const char letter : text) {
    const auto code = static_cast<unsigned char>(letter);
    if (code < 0x20 || code == 0x7f) {
      result += fmt::format("\\x{:02x}", code);
    } else {
      result += letter;
    }
  }
  return result;
}

std::string excerpt(std::string_view text) {
  constexpr std::size_t kLongest = 40;
  return fmt::format("'{}{}'", printable(text.substr(0, kLongest)),
                     text.size() > kLongest ? "..." : "");
}

std::string shape_text(std::span<const i64> shape) {
  constexpr std::size_t kLongest = 8;
  return fmt::format("({}{})", fmt::join(shape.first(std::min(shape.size(), kLongest)), ", "),
                     shape.size() > kLongest ? ", ..." : "");
}

}  // namespace maskforge
