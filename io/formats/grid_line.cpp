#include "io/formats/grid_line.h"

#include <algorithm>
#include <array>

#include "base/fields.h"
#include "base/limits.h"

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

bool is_quoted(std::string_view text) {
  return text.size() >= 2 && text.front() == text.back() &&
         (text.front() == '"' || text.front() == '\'');
}

std::string_view unquoted(std::string_view field) {
  field = trimmed(field);
  // Inside a quoted row, each quote is doubled.
  while (is_quoted(field)) field = trimmed(field.substr(1, field.size() - 2));
  return field;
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

// A spreadsheet quotes a row that it took for one cell, and doubles the quotes inside it.
std::string_view without_row_quotes(std::string_view line) {
  const std::string_view whole = trimmed(line);
  if (!is_quoted(whole)) return line;
  const std::string_view row = whole.substr(1, whole.size() - 2);
  for (std::size_t at = row.find(whole[0]); at != kNowhere; at = row.find(whole[0], at + 2)) {
    if (at + 1 == row.size() || row[at + 1] != whole[0]) return line;
  }
  const bool two_bits = row.size() == 3 && is_bits(row.substr(0, 1)) && is_bits(row.substr(2));
  if (row.find(',') != kNowhere && !two_bits && grid_value(row)) {
    refuse("{} may be one number or a row of two; write a decimal point, or drop the quotes",
           excerpt(whole));
  }
  return content_of(row);
}

// Tabs before the first entry may be an indent, so they do not count.
char separator_of(std::string_view line) {
  line = trimmed(line);
  if (has_unquoted(line, ';')) return ';';
  if (has_unquoted(line, '\t') && line.find(",\t") == kNowhere) return '\t';
  return has_unquoted(line, ',') ? ',' : ' ';
}

}  // namespace

char split_grid_line(std::string_view line, std::vector<std::string_view>& fields) {
  fields.clear();
  line = without_row_quotes(content_of(line));
  const char separator = separator_of(line);
  const auto add = [&](std::string_view field) {
    if (std::ssize(fields) > kMaxDimension) refuse("it has over {} entries", kMaxDimension);
    fields.push_back(field);
  };
  if (const std::string_view bits = trimmed(line); bits.size() > 1 && is_bits(bits)) {
    for (const char& bit : bits) add({&bit, 1});
    return kNoSeparator;
  }
  while (!line.empty()) {
    std::string_view field = line.substr(0, find_unquoted(line, separator));
    line.remove_prefix(std::min(line.size(), field.size() + 1));
    field = trimmed(field);
    // Numbers may be parted by tabs and spaces in turn.
    while (separator == '\t' && field.find(' ') != kNowhere && is_digit(field.front())) {
      add(take_word(field));
      field = trimmed(field);
    }
    if (!field.empty() || separator != ' ') add(unquoted(field));
  }
  while (!fields.empty() && fields.back().empty()) fields.pop_back();
  return separator;
}

bool is_truth(std::string_view field) { return is_word(field, "true") || is_word(field, "false"); }

std::optional<double> grid_value(std::string_view field) {
  if (field.size() == 1 && is_digit(field[0])) return field[0] - '0';
  if (is_word(field, "true")) return 1;
  if (is_word(field, "false")) return 0;
  return field.find(',') == kNowhere ? real_in(field) : real_in(replaced(field, ",", "."));
}

bool is_bits(std::string_view field) {
  return !field.empty() && std::ranges::all_of(field, [](char c) { return c == '0' || c == '1'; });
}

}  // namespace maskforge
