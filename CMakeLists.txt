cmake_minimum_required(VERSION 3.25)
project(maskforge VERSION 0.1.0 LANGUAGES CXX
        DESCRIPTION "JIT kernel generator and autotuner for block-sparse neural networks")

option(MASKFORGE_BUILD_TESTS "Build the tests and the benchmarks' bridge" ${PROJECT_IS_TOP_LEVEL})
option(MASKFORGE_WERROR "Treat compiler warnings as errors" OFF)
option(MASKFORGE_CUDA "Build the GPU back end, if CUDA's headers are found" ON)
option(MASKFORGE_LLVM "Build the CPU back end's LLVM module, if LLVM is found" ON)

if(PROJECT_IS_TOP_LEVEL AND NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "" FORCE)
endif()

include(GNUInstallDirs)
include(cmake/parts.cmake)

find_package(fmt 9 REQUIRED)
find_package(nlohmann_json 3.11 REQUIRED)
find_package(SQLite3 3.35 REQUIRED)
find_package(CLI11 2.1 REQUIRED)
find_package(Threads REQUIRED)
find_path(XXHASH_INCLUDE_DIR xxhash.h REQUIRED)
include(cmake/back_ends.cmake)

foreach(part problem templates generator generator/cpu cache runtime runtime/cpu tuner cli)
  add_subdirectory(${part})
endforeach()
if(MASKFORGE_HAS_LLVM)
  add_subdirectory(jit)
endif()
include(cmake/install.cmake)

if(MASKFORGE_BUILD_TESTS)
  enable_testing()
  add_subdirectory(tests)
  add_subdirectory(scripts/bench)
  add_subdirectory(scripts/bench/cpu)
  add_subdirectory(docs/examples)
endif()
