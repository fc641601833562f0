#pragma once

#include <map>
#include <set>

#include "base/basics.h"
#include "templates/embedded.h"

namespace maskforge {

// Hashes what a compiler reads of a kernel: its source, and the code of the headers that it
// includes, at any depth. Their comments and all other headers do not count.
class SourceDigest {
 public:
  explicit SourceDigest(std::span<const EmbeddedFile> headers);
  static const SourceDigest& embedded();

  std::string of(std::string_view source) const;

 private:
  void add_includes(std::string_view text, std::set<std::string>& names) const;

  std::map<std::string, std::string> code_;  // by the header's name
};

}  // namespace maskforge
