#include "base/fields.h"

#include <algorithm>
#include <charconv>
#include <cmath>

namespace maskforge {

std::string_view trimmed(std::string_view text) {
  while (!text.empty() && is_blank(text.front())) text.remove_prefix(1);
  while (!text.empty() && is_blank(text.back())) text.remove_suffix(1);
  return text;
}

std::string_view take_word(std::string_view& text, bool punctuated) {
  const auto parts = [punctuated](char letter) {
    return punctuated ? parts_fields(letter) : is_blank(letter);
  };
  const char* const begin = std::ranges::find_if_not(text, parts);
  const char* const end = std::find_if(begin, text.end(), parts);
  text = {end, text.end()};
  return {begin, end};
}

bool is_word(std::string_view text, std::string_view word) {
  return std::ranges::equal(
      text, word, [](char a, char b) { return (a >= 'A' && a <= 'Z' ? a - 'A' + 'a' : a) == b; });
}

std::optional<double> real_in(std::string_view field) {
  if (field.starts_with('+') && !field.starts_with("+-")) field.remove_prefix(1);
  double value = 0;
  const auto [end, error] = std::from_chars(field.begin(), field.end(), value);
  if (error == std::errc::invalid_argument) return std::nullopt;
  if (end == field.end()) {
    if (error != std::errc()) refuse("{} is out of the range of f64", excerpt(field));
    return value;
  }
  if (*end != 'D' && *end != 'd') return std::nullopt;
  std::string respelled(field);
  respelled[end - field.begin()] = 'e';
  if (respelled.find_first_of("Dd") != std::string::npos) return std::nullopt;
  return real_in(respelled);
}

std::string shown_field(std::string_view text) {
  const bool ascii = std::ranges::all_of(text, [](char letter) { return (letter & 0x80) == 0; });
  return excerpt(text) + (ascii ? "" : " (with a character outside ASCII)");
}

i64 parse_whole(std::string_view field, std::string_view what) {
  if (field.empty()) refuse("{} is missing", what);
  i64 whole = 0;
  const auto [end, error] = std::from_chars(field.begin(), field.end(), whole);
  if (error == std::errc() && end == field.end() && whole >= 0) return whole;
  const double value = real_in(field).value_or(-1);
  if (!(value >= 0) || value != std::floor(value)) {
    refuse("{} is {}, but must be a whole number from 0 up", what, shown_field(field));
  }
  if (value >= 0x1p53) refuse("{} is {}, which is over every limit", what, excerpt(field));
  return static_cast<i64>(value);
}

}  // namespace maskforge
