#include "io/formats/smtx.h"

#include <cctype>

#include "base/fields.h"
#include "base/limits.h"

namespace maskforge {
namespace {

// The numbers of a file, however they are spread over its lines.
class Numbers {
 public:
  explicit Numbers(Lines& lines) : lines_(lines) { lines.allow_fragments(); }

  // Empty at the end of the file.
  std::string_view next_word() {
    while (true) {
      const std::string_view word = take_word(rest_, true);
      const bool title =
          !begun_ && !word.empty() && std::isalpha(static_cast<unsigned char>(word[0])) != 0;
      if (title) notes.push_back(fmt::format("line {} is taken for a title", lines_.number()));
      if (!word.empty() && !title && word[0] != '%' && word[0] != '#') {
        begun_ = true;
        return word;
      }
      const std::optional<std::string_view> line = lines_.next();
      if (!line) return {};
      rest_ = *line;
    }
  }

  i64 take(std::string_view what) {
    const std::string_view word = next_word();
    if (word.empty()) refuse("the file is cut short: {} is missing", what);
    return lines_.naming_line([&] { return parse_whole(word, what); });
  }

  std::vector<std::string> notes;

 private:
  Lines& lines_;
  std::string_view rest_;
  bool begun_ = false;
};

// A pass that keeps nothing, so that a false promise costs no memory.
bool has_words(Lines lines, i64 count) {
  if (count > lines.max_bytes() / 2 + 1) return false;
  Numbers numbers(lines);
  while (count > 0 && !numbers.next_word().empty()) --count;
  return count == 0;
}

}  // namespace

Entries parse_smtx(Lines lines, Content content) {
  Numbers numbers(lines);
  const Shape shape{numbers.take("the number of rows"), numbers.take("the number of columns")};
  const i64 count = numbers.take("the number of entries");
  lines.naming_line([&] {
    check_extent("shape", shape);
    check_entries(count);
  });
  if (!has_words(lines.restarted(), 3 + shape.rows + 1 + count)) {
    refuse(
        "the file is cut short: it is too small for the {} row offsets and {} column indices that "
        "line {} promises",
        shape.rows + 1, count, lines.number());
  }
  std::vector<i64> starts;
  for (i64 row = 0; row <= shape.rows; ++row) {
    const i64 start = numbers.take("a row offset");
    const i64 min = row == shape.rows ? count : row == 0 ? 0 : starts.back();
    if (start < min || start > (row == 0 ? 0 : count)) {
      refuse("line {}: the {} row offsets must rise from 0 to {}, but number {} is {}",
             lines.number(), shape.rows + 1, count, row + 1, start);
    }
    starts.push_back(start);
  }
  Entries entries(shape, content);
  entries.reserve(count);
  entries.traits().notes = numbers.notes;
  for (i64 row = 0; row < shape.rows; ++row) {
    for (i64 entry = starts[row]; entry < starts[row + 1]; ++entry) {
      const i64 col = numbers.take("a column index");
      lines.naming_line([&] { entries.add(row, col, 1); });
    }
  }
  if (const std::string_view extra = numbers.next_word(); !extra.empty()) {
    refuse("line {}: {} follows the last of {} column indices", lines.number(), excerpt(extra),
           count);
  }
  return entries;
}

}  // namespace maskforge
