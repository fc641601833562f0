// Catch2 in version 2 (Debian 12) or 3 (Ubuntu 24.04).
#pragma once

#if __has_include(<catch2/catch_all.hpp>)
#include <catch2/catch_session.hpp>
#include <catch2/catch_test_macros.hpp>
#include <catch2/generators/catch_generators_all.hpp>
#else
#include <catch2/catch.hpp>
#endif

#include "base/basics.h"

namespace maskforge::test {

// How many random cases a slow test draws. Under the sanitizers each takes 15 times as long.
constexpr int seeds(int count) {
#ifdef MASKFORGE_FEW_SEEDS
  return (count + 5) / 6;
#else
  return count;
#endif
}

// What `action` throws, which must be a `Kind`.
template <class Kind = InputError, class Action>
std::string error_of(Action action) {
  try {
    action();
  } catch (const Kind& error) {
    return error.what();
  }
  return "(no error)";
}

inline bool contains(std::string_view text, std::string_view part) {
  return text.find(part) != std::string_view::npos;
}

}  // namespace maskforge::test

#define CHECK_CONTAINS(text, part)                    \
  do {                                                \
    const auto searched = std::string(text);          \
    CAPTURE(searched);                                \
    CHECK(maskforge::test::contains(searched, part)); \
  } while (false)

#define CHECK_REFUSED(expression, part) \
  CHECK_CONTAINS(maskforge::test::error_of([&] { (void)(expression); }), part)
