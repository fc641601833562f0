// Names as users type them in manifests and flags.
#pragma once

#include "base/names.h"

namespace maskforge {

// In lower case, with _ for -, and with our name for what PyTorch or Hugging Face call otherwise.
std::string usual_spelling(std::string_view typed);

template <class Enum>
Enum parse_spelling(std::string_view typed) {
  if (const std::optional<Enum> value = find_name<Enum>(usual_spelling(typed))) return *value;
  return parse_name<Enum>(typed);
}

}  // namespace maskforge
