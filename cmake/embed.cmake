# Writes OUTPUT, which defines templates/embedded.h for FILES, named as an #include names them.

set(entries "")
list(SORT FILES)
foreach(path IN LISTS FILES)
  file(RELATIVE_PATH name ${ROOT} ${path})
  string(REGEX REPLACE "^include/" "" name ${name})
  file(READ ${path} text)
  string(APPEND entries "{\"${name}\", R\"embedded(${text})embedded\"},\n")
endforeach()
string(SHA256 hash "${entries}")
string(SUBSTRING ${hash} 0 16 hash)

file(WRITE ${OUTPUT} "#include \"templates/embedded.h\"
namespace maskforge {
std::span<const EmbeddedFile> embedded_templates() {
  static constexpr EmbeddedFile kFiles[] = {${entries}};
  return kFiles;
}
const char* templates_hash() { return \"${hash}\"; }
}
")
