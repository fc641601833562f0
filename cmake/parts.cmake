# The settings that all targets share.

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)

# The build tree is laid out like an install, so that the library finds the command in both.
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/${CMAKE_INSTALL_BINDIR})
set(CMAKE_LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/${CMAKE_INSTALL_LIBDIR})

add_compile_options(-Wall -Wextra -Wshadow -Werror=switch -Wno-missing-field-initializers
                    $<$<BOOL:${MASKFORGE_WERROR}>:-Werror>)

# -O3 makes the build slower, and GCC 12 then warns falsely about every `"text" + string`.
string(REPLACE -O3 -O2 CMAKE_CXX_FLAGS_RELEASE "${CMAKE_CXX_FLAGS_RELEASE}")

# With relative paths, checkouts share their objects. ccache needs the sloppiness for precompiled
# headers.
find_program(CCACHE ccache)
if(CCACHE AND PROJECT_IS_TOP_LEVEL AND NOT CMAKE_CXX_COMPILER_LAUNCHER)
  set(CMAKE_CXX_COMPILER_LAUNCHER env CCACHE_BASEDIR=${PROJECT_SOURCE_DIR}
                                  CCACHE_SLOPPINESS=pch_defines,time_macros ${CCACHE})
  add_compile_options("$<$<CXX_COMPILER_ID:Clang>:SHELL:-Xclang -fno-pch-timestamp>")
endif()

# One source folder is one static library, so that the linker enforces who may use whom.
# It has the sources of that folder and of those named after FOLDERS, at any depth below those.
function(maskforge_add_part name)
  cmake_parse_arguments(PARSE_ARGV 1 part "" "" FOLDERS)
  file(GLOB own CONFIGURE_DEPENDS *.cpp)
  list(FILTER own EXCLUDE REGEX "/main\\.cpp$")
  add_library(maskforge_${name} STATIC ${own} ${part_UNPARSED_ARGUMENTS})
  foreach(folder IN LISTS part_FOLDERS)
    file(GLOB_RECURSE below CONFIGURE_DEPENDS ${folder}/*.cpp)
    target_sources(maskforge_${name} PRIVATE ${below})
  endforeach()
  target_include_directories(maskforge_${name}
                             PUBLIC ${PROJECT_SOURCE_DIR} ${PROJECT_SOURCE_DIR}/include)
endfunction()
