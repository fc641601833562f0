#include "problem/formats/text_grid.h"

#include <algorithm>
#include <cctype>
#include <charconv>

#include "problem/limits.h"

namespace maskforge {
namespace {

constexpr std::string_view kBlanks = " \t";
constexpr std::string_view kSeparators = " \t,;";

// Removes and returns everything in front of the first of `stops`.
std::string_view take_until(std::string_view& text, std::string_view stops) {
  const std::string_view front = text.substr(0, text.find_first_of(stops));
  text.remove_prefix(front.size());
  return front;
}

void skip(std::string_view& text, std::string_view letters) {
  text.remove_prefix(std::min(text.size(), text.find_first_not_of(letters)));
}

bool is_word(std::string_view text, std::string_view word) {
  return std::ranges::equal(text, word,
                            [](unsigned char a, char b) { return std::tolower(a) == b; });
}

bool parse_entry(std::string_view field) {
  if (field.size() >= 2 && field.front() == '"' && field.back() == '"') {
    field = field.substr(1, field.size() - 2);
  }
  if (field == "1" || is_word(field, "true")) return true;
  if (field == "0" || is_word(field, "false")) return false;
  double value = -1;
  const char* const end = field.data() + field.size();
  if (std::from_chars(field.data(), end, value).ptr != end || (value != 0 && value != 1)) {
    refuse("{} is not 0 or 1", excerpt(field));
  }
  return value == 1;
}

std::vector<bool> parse_row(std::string_view line) {
  line = line.substr(0, line.find_last_not_of(kSeparators) + 1);
  skip(line, kBlanks);
  std::vector<bool> row;
  if (line.find_first_not_of("01") == std::string_view::npos) {
    for (const char digit : line) row.push_back(digit == '1');
    return row;
  }
  while (!line.empty()) {
    const std::string_view field = take_until(line, kSeparators);
    if (field.empty()) refuse("entry {} is empty; write 0", row.size() + 1);
    if (field.size() > 1 && field.find_first_not_of("01") == std::string_view::npos) {
      refuse("{} is not 0 or 1; separate all entries or none", excerpt(field));
    }
    row.push_back(parse_entry(field));
    skip(line, kBlanks);
    if (line.starts_with(',') || line.starts_with(';')) line.remove_prefix(1);
    skip(line, kBlanks);
  }
  return row;
}

void append_row(Matrix& matrix, const std::vector<bool>& row) {
  if (matrix.shape.rows > 0 && std::ssize(row) != matrix.shape.cols) {
    refuse("it has {} entries, but the rows above have {}", row.size(), matrix.shape.cols);
  }
  matrix.shape = {matrix.shape.rows + 1, std::ssize(row)};
  check_extent("shape", matrix.shape);
  for (i32 col = 0; col < std::ssize(row); ++col) {
    if (row[col]) matrix.columns.push_back(col);
  }
  matrix.row_start.push_back(std::ssize(matrix.columns));
}

}  // namespace

Matrix parse_text_grid(std::string_view text, Content content) {
  if (text.starts_with("\xff\xfe") || text.starts_with("\xfe\xff")) {
    refuse("the text is UTF-16; save it as UTF-8");
  }
  if (text.substr(0, 4096).find('\0') != std::string_view::npos) {
    refuse("this is neither a .npy file nor a text grid of 0 and 1");
  }
  if (text.starts_with("\xef\xbb\xbf")) text.remove_prefix(3);
  Matrix matrix;
  for (i64 number = 1; !text.empty(); ++number) {
    std::string_view line = take_until(text, "\r\n");
    text.remove_prefix(text.starts_with("\r\n") ? 2 : text.empty() ? 0 : 1);
    try {
      const std::vector<bool> row = parse_row(take_until(line, "#"));
      if (!row.empty()) append_row(matrix, row);
    } catch (const InputError& error) {
      refuse("line {}: {}", number, error.what());
    }
  }
  if (matrix.shape.rows == 0) refuse("the file has no rows");
  if (content == Content::values) matrix.values.assign(matrix.columns.size(), 1);
  return matrix;
}

std::string format_text_grid(ByteView entries, i64 cols, char separator) {
  std::string text;
  text.reserve(2 * entries.size());
  for (i64 i = 0; i < std::ssize(entries); ++i) {
    text += entries[i] != 0 ? '1' : '0';
    text += (i + 1) % cols == 0 ? '\n' : separator;
  }
  return text;
}

}  // namespace maskforge
