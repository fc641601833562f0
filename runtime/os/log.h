#pragma once

#include <cstdio>
#include <cstdlib>

#include "base/basics.h"

namespace maskforge {

// The library prints nothing unless MASKFORGE_LOG is set.
inline bool logging() {
  const char* const value = std::getenv("MASKFORGE_LOG");
  return value != nullptr && *value != '\0' && std::string_view(value) != "0";
}

template <class... Arguments>
void log_line(fmt::format_string<Arguments...> message, Arguments&&... arguments) {
  if (!logging()) return;
  const std::string line = fmt::format(message, std::forward<Arguments>(arguments)...);
  std::fprintf(stderr, "maskforge: %s\n", line.c_str());
}

}  // namespace maskforge
