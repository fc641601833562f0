// The vocabulary that every other file uses.
#pragma once

#include <fmt/core.h>

#include <cstddef>
#include <cstdint>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "maskforge/error.h"
#include "maskforge/types.h"

namespace maskforge {

using i32 = std::int32_t;
using i64 = std::int64_t;
using u32 = std::uint32_t;
using u64 = std::uint64_t;
using Bytes = std::vector<std::uint8_t>;
using ByteView = std::span<const std::uint8_t>;

constexpr i64 ceil_div(i64 value, i64 divisor) { return (value + divisor - 1) / divisor; }
constexpr i64 round_up(i64 value, i64 unit) { return ceil_div(value, unit) * unit; }

template <class Range>
ByteView bytes_of(const Range& range) {
  return {reinterpret_cast<const std::uint8_t*>(range.data()),
          range.size() * sizeof(*range.data())};
}

inline std::string_view text_of(ByteView bytes) {
  return {reinterpret_cast<const char*>(bytes.data()), bytes.size()};
}

template <class Kind = Error, class... Arguments>
[[noreturn]] void fail(fmt::format_string<Arguments...> message, Arguments&&... arguments) {
  throw Kind(fmt::format(message, std::forward<Arguments>(arguments)...));
}

// Blames the caller's input.
template <class... Arguments>
[[noreturn]] void refuse(fmt::format_string<Arguments...> message, Arguments&&... arguments) {
  fail<InputError>(message, std::forward<Arguments>(arguments)...);
}

inline std::string to_string(Shape shape) { return fmt::format("{}x{}", shape.rows, shape.cols); }
std::string shape_text(std::span<const i64> shape);

// Users' text, made safe to print: control characters are escaped.
std::string printable(std::string_view text);

// Part of an input for an error message: printable, shortened and in quotes.
std::string excerpt(std::string_view text);

}  // namespace maskforge
