#include "cli/db/csv.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <cctype>

#include "base/fields.h"

namespace maskforge::cli {
namespace {

// Behind an apostrophe if `marked`, so that a spreadsheet takes it for text.
std::string quoted_cell(std::string_view text, bool marked) {
  return fmt::format(R"("{}{}")", marked ? "'" : "", replaced(text, R"(")", R"("")"));
}

// Blanks may hide the sign, and East Asian versions take full-width signs too. An apostrophe of
// the text's own gets another, so that taking one off always gives the text back.
bool may_be_formula(std::string_view text) {
  return !text.empty() && (static_cast<unsigned char>(text[0]) <= ' ' ||
                           text.find_first_of("=+-@'") == 0 || text.starts_with("\xef\xbc"));
}

// Such as 0.1, 1e5, (2), $3, TRUE or dec1.
bool may_be_value(std::string_view text) {
  const auto is_letter = [](unsigned char each) { return std::isalpha(each) != 0; };
  const std::string word = lower_case({text.begin(), std::ranges::find_if_not(text, is_letter)});
  if (word.empty()) return !text.empty() && static_cast<unsigned char>(text[0]) < 0x80;
  const std::string_view rest = text.substr(word.size());
  if (rest.empty()) return word == "true" || word == "false";
  constexpr std::array<std::string_view, 12> kMonths{
      "january", "february", "march",     "april",   "may",      "june",
      "july",    "august",   "september", "october", "november", "december"};
  return word.size() >= 3 && rest.find_first_not_of("0123456789 -/.,") == std::string_view::npos &&
         std::ranges::any_of(kMonths, [&](auto month) { return month.starts_with(word); });
}

std::string csv_cell(const Json& value) {
  if (value.is_null()) return "";
  if (value.is_number() || value.is_boolean()) return value.dump();
  const std::string text = value.is_string() ? value.get<std::string>() : one_line(value);
  return quoted_cell(text, may_be_formula(text));
}

}  // namespace

// A row for each name. Names come first, where their quotes hold whatever the separator is taken
// to be.
std::string csv_of(const Json& winners) {
  constexpr std::array kColumns{
      "id",         "mask_hash", "rows",     "cols",         "block",      "blocks", "op",
      "parameters", "arch",      "device",   "processors",   "batch",      "family", "layout",
      "config",     "time_us",   "dense_us", "measured",     "stale",      "effort", "compiler",
      "tuned_at",   "joules",    "watts",    "dense_joules", "dense_watts"};
  std::string text = fmt::format("name,{}\r\n", fmt::join(kColumns, ","));
  for (Json winner : winners) {
    winner["block"] = to_string(Shape{winner["block"][0], winner["block"][1]});
    std::string cells;
    for (const char* column : kColumns) cells += "," + csv_cell(winner[column]);
    if (winner["names"].empty()) winner["names"].push_back("");
    for (const std::string& name : winner["names"].get<std::vector<std::string>>())
      text += quoted_cell(name, may_be_formula(name) || may_be_value(name)) + cells + "\r\n";
  }
  return text;
}

}  // namespace maskforge::cli
