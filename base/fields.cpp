#include "base/fields.h"

#include <algorithm>
#include <cmath>

namespace maskforge {
namespace {

char lowered(char letter) {
  return letter >= 'A' && letter <= 'Z' ? static_cast<char>(letter - 'A' + 'a') : letter;
}

}  // namespace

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

std::string replaced(std::string_view text, std::string_view from, std::string_view to) {
  std::string result;
  for (auto at = text.find(from); at != std::string_view::npos; at = text.find(from)) {
    result.append(text.substr(0, at)).append(to);
    text.remove_prefix(at + from.size());
  }
  return result.append(text);
}

std::string lower_case(std::string_view text) {
  std::string result(text);
  std::ranges::transform(result, result.begin(), lowered);
  return result;
}

bool is_word(std::string_view text, std::string_view word) {
  return std::ranges::equal(text, word, {}, lowered);
}

i64 parse_integer(std::string_view what, std::string_view text, i64 min, i64 max) {
  if (const auto value = number_in(text, min, max)) return *value;
  refuse("{} takes a whole number from {} to {}, not {}", what, min, max, excerpt(text));
}

double parse_real(std::string_view what, std::string_view text, double min, double max) {
  if (const auto value = number_in(text, min, max)) return *value;
  refuse("{} takes a number from {} to {}, not {}", what, min, max, excerpt(text));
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
  if (const auto whole = number_in<i64>(field, 0, INT64_MAX)) return *whole;
  const double value = real_in(field).value_or(-1);
  if (!(value >= 0) || value != std::floor(value)) {
    refuse("{} is {}, but must be a whole number from 0 up", what, shown_field(field));
  }
  if (value >= 0x1p53) refuse("{} is {}, which is over every limit", what, excerpt(field));
  return static_cast<i64>(value);
}

}  // namespace maskforge
