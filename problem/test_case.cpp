#include "problem/test_case.h"

#include <algorithm>
#include <cmath>
#include <cstring>

#include "problem/dtype.h"

namespace maskforge {

i64 TestOutput::bytes() const { return elements * size_of(dtype); }

std::optional<std::string> TestOutput::first_error(ByteView actual) const {
  if (std::ssize(actual) != bytes()) fail("{} bytes to check, not {}", actual.size(), bytes());
  const i64 period = std::ssize(expected);
  for (i64 first = 0; first < elements; first += period) {
    const i64 count = std::min(period, elements - first);
    const std::uint8_t* const part = &actual[first * size_of(dtype)];
    // Most kernels repeat themselves bit for bit, and the first period has passed.
    if (first > 0 && std::memcmp(part, actual.data(), count * size_of(dtype)) == 0) continue;
    for (i64 i = 0; i < count; ++i) {
      const double value = load_element(dtype, part, i);
      if (!(std::abs(value - expected[i]) <= tolerance[i])) {
        return fmt::format("element {} is {}, but should be {} within {:.3g}", first + i, value,
                           expected[i], tolerance[i]);
      }
    }
  }
  return std::nullopt;
}

}  // namespace maskforge
