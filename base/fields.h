// The words and numbers on a line of text.
#pragma once

#include <charconv>
#include <optional>

#include "base/basics.h"

namespace maskforge {

constexpr bool is_blank(char letter) { return letter == ' ' || letter == '\t'; }
constexpr bool parts_fields(char letter) {
  return is_blank(letter) || letter == ',' || letter == ';';
}
constexpr bool is_digit(char letter) { return letter >= '0' && letter <= '9'; }

std::string_view trimmed(std::string_view text);

// Removes and returns the first word; empty if there is none. Blanks part words, and so do commas
// and semicolons if `punctuated`.
std::string_view take_word(std::string_view& text, bool punctuated = false);

// With `to` for each `from`.
std::string replaced(std::string_view text, std::string_view from, std::string_view to);

// Of ASCII letters, whatever the locale.
std::string lower_case(std::string_view text);

// `word` is in lower case; `text` may be in any.
bool is_word(std::string_view text, std::string_view word);

// The number that is all of the text, if it is one and lies in the range.
template <class Number>
std::optional<Number> number_in(std::string_view text, Number min, Number max) {
  Number value{};
  const auto [end, error] = std::from_chars(text.begin(), text.end(), value);
  if (error == std::errc() && end == text.end() && value >= min && value <= max) return value;
  return std::nullopt;
}

// These refuse any other text. `what` is the flag or variable that has it.
i64 parse_integer(std::string_view what, std::string_view text, i64 min, i64 max);
double parse_real(std::string_view what, std::string_view text, double min, double max);

// Takes a plus sign, and Fortran's exponent letter D. Refuses what is out of the range of f64.
std::optional<double> real_in(std::string_view field);

// For a message: the text in quotes, with a remark if a character in it is not what it looks like.
std::string shown_field(std::string_view text);

// Takes 3.0 and 3e0 for 3. `what` names the field in an error.
i64 parse_whole(std::string_view field, std::string_view what);

}  // namespace maskforge
