# Writes OUTPUT, which defines generator_hash() as a hash of FILES.

set(hashes "")
foreach(path IN LISTS FILES)
  file(SHA256 ${path} hash)
  string(APPEND hashes ${hash})
endforeach()
string(SHA256 hash "${hashes}")
string(SUBSTRING ${hash} 0 16 hash)

file(WRITE ${OUTPUT} "#include \"generator/plan.h\"
const char* maskforge::generator_hash() { return \"${hash}\"; }
")
