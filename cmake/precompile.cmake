# Precompiles the libraries' headers that most files include. That would hide a missing #include, so
# clang-tidy reads the sources without them.

set(headers algorithm array charconv chrono cmath filesystem functional map memory mutex numeric
            optional set span string thread variant vector fmt/format.h nlohmann/json.hpp)
list(TRANSFORM headers REPLACE ".+" "<\\0>")

file(CONFIGURE OUTPUT precompiled.cpp CONTENT "")
add_library(maskforge_precompiled STATIC ${PROJECT_BINARY_DIR}/precompiled.cpp)
target_link_libraries(maskforge_precompiled PRIVATE fmt::fmt nlohmann_json::nlohmann_json)
target_precompile_headers(maskforge_precompiled PRIVATE ${headers})
foreach(part base problem io manifest generator cache runtime tuner cli test_support)
  if(TARGET maskforge_${part})
    target_precompile_headers(maskforge_${part} REUSE_FROM maskforge_precompiled)
  endif()
endforeach()

# The tests are compiled with other flags.
if(TARGET maskforge_tests)
  target_precompile_headers(maskforge_tests PRIVATE ${headers} ${PROJECT_SOURCE_DIR}/tests/support/catch.h)
  set_source_files_properties(${PROJECT_SOURCE_DIR}/tests/support/main.cpp
                              TARGET_DIRECTORY maskforge_tests PROPERTIES SKIP_PRECOMPILE_HEADERS ON)
endif()
