#include "cli/db/csv.h"

#include <algorithm>
#include <array>
#include <cctype>

namespace maskforge::cli {
namespace {

std::string quoted(std::string_view text, bool marked) {
  std::string cell = marked ? "\"'" : "\"";
  for (const char each : text) cell.append(each == '"' ? 2 : 1, each);
  return cell + '"';
}

// Blanks may hide the sign, and East Asian versions take full-width signs too. An apostrophe of
// the text's own gets another, so that taking one off always gives the text back.
bool may_be_formula(std::string_view text) {
  return !text.empty() && (static_cast<unsigned char>(text[0]) <= ' ' ||
                           text.find_first_of("=+-@'") == 0 || text.starts_with("\xef\xbc"));
}

// Such as 0.1, 1e5, (2), $3, TRUE or dec1.
bool may_be_value(std::string_view text) {
  std::string word;
  for (std::size_t i = 0; i < text.size() && std::isalpha(static_cast<unsigned char>(text[i])); ++i)
    word += static_cast<char>(std::tolower(static_cast<unsigned char>(text[i])));
  if (word.empty()) return !text.empty() && static_cast<unsigned char>(text[0]) < 0x80;
  const std::string_view rest = text.substr(word.size());
  if (rest.empty()) return word == "true" || word == "false";
  constexpr std::array<std::string_view, 12> kMonths{
      "january", "february", "march",     "april",   "may",      "june",
      "july",    "august",   "september", "october", "november", "december"};
  return word.size() >= 3 && rest.find_first_not_of("0123456789 -/.,") == std::string_view::npos &&
         std::ranges::any_of(kMonths, [&](auto month) { return month.starts_with(word); });
}

}  // namespace

std::string csv_text(std::string_view text) { return quoted(text, may_be_formula(text)); }

std::string csv_name(std::string_view name) {
  return quoted(name, may_be_formula(name) || may_be_value(name));
}

}  // namespace maskforge::cli
