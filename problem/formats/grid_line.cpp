#include "problem/formats/grid_line.h"

#include <algorithm>
#include <array>

#include "problem/formats/fields.h"

namespace maskforge {
namespace {

constexpr auto kNowhere = std::string_view::npos;

// The first `letter` that is outside double quotes.
std::size_t find_unquoted(std::string_view text, char letter) {
  bool quoted = false;
  for (std::size_t i = 0; i < text.size(); ++i) {
    if (text[i] == letter && !quoted) return i;
    quoted ^= text[i] == '"';
  }
  return kNowhere;
}

bool has_unquoted(std::string_view text, char letter) {
  return text.find(letter) != kNowhere && find_unquoted(text, letter) != kNowhere;
}

std::string_view unquoted(std::string_view field) {
  field = trimmed(field);
  const bool quoted = field.size() >= 2 && field.front() == field.back() &&
                      (field.front() == '"' || field.front() == '\'');
  return quoted ? trimmed(field.substr(1, field.size() - 2)) : field;
}

// A spreadsheet's error values look like comments, but are entries.
bool starts_with_error_value(std::string_view text) {
  constexpr std::array kErrors{"#N/A", "#DIV/0!", "#NAME?", "#NULL!", "#NUM!", "#REF!", "#VALUE!"};
  return std::ranges::any_of(kErrors, [&](const char* error) { return text.starts_with(error); });
}

std::string_view content_of(std::string_view line) {
  const std::string_view start = trimmed(line);
  if (start.starts_with('%') || start.starts_with("//") || start.starts_with("```")) return {};
  const std::size_t hash = has_unquoted(line, '#') ? find_unquoted(line, '#') : line.size();
  if (!starts_with_error_value(line.substr(hash))) line = line.substr(0, hash);
  line = line.substr(0, line.find_last_not_of(" \t,;") + 1);
  if (start.starts_with('[') || start.starts_with(']')) {
    line = line.substr(0, line.find_last_not_of("] \t") + 1);
    line.remove_prefix(std::min(line.size(), line.find_first_not_of("[ \t")));
  }
  return line;
}

char separator_of(std::string_view line) {
  if (has_unquoted(line, ';')) return ';';
  if (has_unquoted(line, '\t') && line.find(",\t") == kNowhere) return '\t';
  return has_unquoted(line, ',') ? ',' : ' ';
}

}  // namespace

void split_grid_line(std::string_view line, std::vector<std::string_view>& fields) {
  fields.clear();
  line = content_of(line);
  const char separator = separator_of(line);
  while (!line.empty()) {
    std::string_view field = line.substr(0, find_unquoted(line, separator));
    line.remove_prefix(std::min(line.size(), field.size() + 1));
    field = trimmed(field);
    // Numbers may be parted by tabs and spaces in turn.
    while (separator == '\t' && field.find(' ') != kNowhere && is_digit(field.front())) {
      fields.push_back(take_word(field));
      field = trimmed(field);
    }
    if (!field.empty() || separator != ' ') fields.push_back(unquoted(field));
  }
  while (!fields.empty() && fields.back().empty()) fields.pop_back();
}

std::optional<double> grid_value(std::string_view field) {
  if (field.size() == 1 && is_digit(field[0])) return field[0] - '0';
  if (is_word(field, "true")) return 1;
  if (is_word(field, "false")) return 0;
  if (field.find(',') == kNowhere) return real_in(field);
  std::string respelled(field);
  std::ranges::replace(respelled, ',', '.');
  return real_in(respelled);
}

bool is_bits(std::string_view field) {
  return !field.empty() && std::ranges::all_of(field, [](char c) { return c == '0' || c == '1'; });
}

}  // namespace maskforge
