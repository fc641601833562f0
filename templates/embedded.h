// The .cuh files of this folder, as they were when the library was built.
#pragma once

#include <span>

namespace maskforge {

struct EmbeddedFile {
  const char* name;  // as an #include names it
  const char* text;
};

std::span<const EmbeddedFile> embedded_templates();

// Changes whenever a template does.
const char* templates_hash();

}  // namespace maskforge
