#include "problem/test_case.h"

#include <algorithm>
#include <atomic>
#include <cmath>
#include <cstring>

#include "base/dtype.h"
#include "problem/reference/reference.h"

namespace maskforge {

namespace {

i64 element_bytes(const TestOutput& output) { return output.is_fp8 ? 1 : size_of(output.dtype); }

double element_of(const TestOutput& output, ByteView actual, i64 index) {
  if (output.is_fp8) return from_e4m3(actual[index]);
  if (!output.is_i32) return load_element(output.dtype, actual.data(), index);
  i32 integer = 0;
  std::memcpy(&integer, &actual[index * sizeof integer], sizeof integer);
  return integer;
}

// Checks `count` elements from `first` on against the pattern's from `source` on.
std::optional<std::string> first_error_in(const TestOutput& output, ByteView actual, i64 first,
                                          i64 count, i64 source) {
  for (i64 i = 0; i < count; ++i) {
    const double value = element_of(output, actual, first + i);
    const double expected = output.expected[source + i];
    const double tolerance = output.tolerance[source + i];
    if (tolerance < 0 || (std::isnan(value) && std::isnan(expected))) continue;
    if (value != expected && !(std::abs(value - expected) <= tolerance)) {
      return fmt::format("element {} is {}, but should be {} within {:.3g}", first + i, value,
                         expected, tolerance);
    }
  }
  return std::nullopt;
}

// A large output takes several threads.
bool same_bytes(const std::uint8_t* a, const std::uint8_t* b, i64 bytes) {
  constexpr i64 kBytesPerStep = 16;
  std::atomic<bool> differs = false;
  share_out(bytes, bytes / kBytesPerStep, [&](i64 begin, i64 end) {
    if (std::memcmp(a + begin, b + begin, end - begin) != 0) differs = true;
  });
  return !differs;
}

}  // namespace

i64 TestOutput::bytes() const { return elements * element_bytes(*this); }

// Most kernels repeat themselves bit for bit, and what has passed once needs no second look.
std::optional<std::string> TestOutput::first_error(ByteView actual) const {
  if (std::ssize(actual) != bytes()) fail("{} bytes to check, not {}", actual.size(), bytes());
  if (elements == 0) return std::nullopt;
  const Rows flat{elements, std::ssize(expected), {0}};
  const Rows& order = rows ? *rows : flat;
  const i64 size = element_bytes(*this);
  const auto same = [&](i64 a, i64 b, i64 count) {
    return same_bytes(&actual[a * size], &actual[b * size], count * size);
  };
  std::vector<i64> passed(expected.size() / order.distinct, -1);
  for (i64 start = 0; start < elements; start += order.length) {
    const i64 source = order.sources[start / order.length % std::ssize(order.sources)];
    if (passed[source] >= 0 && same(start, passed[source], order.length)) continue;
    const i64 rest = order.length - order.distinct;
    const bool repeats = rest > 0 && same(start + order.distinct, start, rest);
    const i64 end = repeats ? order.distinct : order.length;
    for (i64 done = 0; done < end; done += order.distinct) {
      const i64 count = std::min(order.distinct, order.length - done);
      if (done > 0 && same(start + done, start, count)) continue;
      if (auto error = first_error_in(*this, actual, start + done, count, source * order.distinct))
        return error;
    }
    passed[source] = start;
  }
  return std::nullopt;
}

}  // namespace maskforge
