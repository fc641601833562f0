#include "generator/source_digest.h"

#include <algorithm>

#include "base/hash.h"

namespace maskforge {
namespace {

// The length of the literal that `text` starts with. A stray quote, such as a separator of digits,
// reaches to the end of its line at most.
std::size_t literal_length(std::string_view text) {
  std::size_t end = 1;
  while (end < text.size() && text[end] != text[0] && text[end] != '\n')
    end += text[end] == '\\' ? 2 : 1;
  return std::min(end + 1, text.size());
}

// Also without blank lines and trailing spaces, which come and go with comments.
std::string without_comments(std::string_view text) {
  std::string code;
  while (!text.empty()) {
    std::size_t length = 1;
    if (text.starts_with("//")) {
      length = text.find('\n');
    } else if (text.starts_with("/*")) {
      length = std::min(text.find("*/", 2), text.size()) + 2;
      code += ' ';
    } else if (text[0] == '\n') {
      code.erase(code.find_last_not_of(" \n") + 1);
      if (!code.empty()) code += '\n';
    } else {
      length = text[0] == '"' || text[0] == '\'' ? literal_length(text)
                                                 : text.find_first_of("/\"'\n", 1);
      code += text.substr(0, length);
    }
    text.remove_prefix(std::min(length, text.size()));
  }
  return code;
}

}  // namespace

SourceDigest::SourceDigest(std::span<const EmbeddedFile> headers) {
  for (const EmbeddedFile& header : headers) code_[header.name] = without_comments(header.text);
}

const SourceDigest& SourceDigest::embedded() {
  static const SourceDigest kEmbedded(embedded_templates());
  return kEmbedded;
}

std::string SourceDigest::of(std::string_view source) const {
  std::set<std::string> names;
  add_includes(source, names);
  std::string digest = hash_parts({source});
  for (const std::string& name : names) digest = hash_parts({digest, code_.at(name)});
  return digest;
}

void SourceDigest::add_includes(std::string_view text, std::set<std::string>& names) const {
  constexpr std::string_view kDirective = "#include ";
  for (std::size_t at = 0; (at = text.find(kDirective)) != std::string_view::npos;) {
    text.remove_prefix(std::min(at + kDirective.size() + 1, text.size()));
    const std::string name(text.substr(0, text.find_first_of("\">")));
    if (!code_.contains(name)) fail("a kernel includes {}, which is no template", excerpt(name));
    if (names.insert(name).second) add_includes(code_.at(name), names);
  }
}

}  // namespace maskforge
