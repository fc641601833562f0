find_package(Catch2 REQUIRED)

add_library(maskforge_test_support STATIC
  cpu/programs.cpp
  simulator/attention/decode.cpp
  simulator/attention/tiles.cpp
  simulator/band.cpp
  simulator/device.cpp
  simulator/grouped.cpp
  simulator/factors.cpp
  simulator/fine.cpp
  simulator/fused.cpp
  simulator/kernel.cpp
  simulator/mixed.cpp
  simulator/outer.cpp
  simulator/panel.cpp
  simulator/row_kernels.cpp
  simulator/selection.cpp
  simulator/tokens.cpp
  simulator/window.cpp
  support/attention.cpp
  support/attention_call/check.cpp
  support/attention_call/draw.cpp
  support/attention_call/solve.cpp
  support/convolution.cpp
  support/families.cpp
  support/fine.cpp
  support/needs.cpp
  support/problems.cpp
  support/scratch.cpp
  support/training.cpp
  support/variants.cpp)
target_include_directories(maskforge_test_support PUBLIC ${CMAKE_CURRENT_SOURCE_DIR})
target_link_libraries(maskforge_test_support PUBLIC maskforge_runtime
                      PRIVATE nlohmann_json::nlohmann_json)
# The interpreters are not under test, and are slow unless optimised.
if(CMAKE_CXX_FLAGS MATCHES -fsanitize=address)
  file(GLOB_RECURSE interpreters simulator/*.cpp)
  set_source_files_properties(${interpreters} PROPERTIES SKIP_PRECOMPILE_HEADERS ON
                              COMPILE_OPTIONS "-O1;-fno-sanitize=all")
endif()

add_executable(maskforge_simulated simulator/machine.cpp simulator/main.cpp)
target_link_libraries(maskforge_simulated PRIVATE maskforge_cli maskforge_test_support)

add_executable(maskforge_threads threads/main.cpp)
target_link_libraries(maskforge_threads PRIVATE maskforge_test_support)
foreach(name version_1.sql release_0.1.db.gz release_0.1.jsonl)
  configure_file(service/${name} ${CMAKE_RUNTIME_OUTPUT_DIRECTORY}/${name} COPYONLY)
endforeach()

file(GLOB sources CONFIGURE_DEPENDS ${CMAKE_CURRENT_SOURCE_DIR}/*/*_test.cpp)
if(NOT MASKFORGE_HAS_CUDA)
  list(FILTER sources EXCLUDE REGEX "/(gpu|templates)/[^/]+$")
endif()
if(NOT MASKFORGE_HAS_LLVM)
  list(FILTER sources EXCLUDE REGEX "/cpu/[^/]+$|/data/cpu_test.cpp$")
endif()
add_executable(maskforge_tests support/fixture.cpp support/main.cpp ${sources})
target_link_libraries(maskforge_tests PRIVATE maskforge_test_support maskforge_tuner maskforge_manifest
                      Catch2::Catch2 SQLite::SQLite3 nlohmann_json::nlohmann_json)
# Test bodies take much longer to optimise than to run.
target_compile_options(maskforge_tests PRIVATE -O0)
if(CMAKE_CXX_FLAGS MATCHES -fsanitize=address)
  target_compile_definitions(maskforge_tests PRIVATE MASKFORGE_FEW_SEEDS)
endif()
add_dependencies(maskforge_tests maskforge_command maskforge_simulated)

# A folder's tests carry its name as their first tag.
list(TRANSFORM sources REPLACE ".*/([^/]+)/[^/]+$" "\\1" OUTPUT_VARIABLE folders)
list(REMOVE_DUPLICATES folders)
foreach(folder IN LISTS folders)
  add_test(NAME ${folder} COMMAND maskforge_tests "[${folder}]")
  set_tests_properties(${folder} PROPERTIES SKIP_RETURN_CODE 77 TIMEOUT 900)
endforeach()

add_test(NAME package COMMAND ${CMAKE_CURRENT_SOURCE_DIR}/package/check ${PROJECT_BINARY_DIR})
set_tests_properties(package PROPERTIES ENVIRONMENT "CMAKE_GENERATOR=${CMAKE_GENERATOR}")
if(MASKFORGE_HAS_LLVM)
  add_test(NAME python COMMAND ${CMAKE_CURRENT_SOURCE_DIR}/python/run)
  # It takes longest, so it starts first.
  set_tests_properties(python PROPERTIES ENVIRONMENT MASKFORGE_BUILD_DIR=${PROJECT_BINARY_DIR}
                       COST 1000 TIMEOUT 1800 RESOURCE_LOCK gpu)
endif()
if(MASKFORGE_HAS_CUDA)
  add_test(NAME sanitizer COMMAND ${CMAKE_CURRENT_SOURCE_DIR}/gpu/sanitize $<TARGET_FILE:maskforge_tests>)
  set_tests_properties(sanitizer PROPERTIES SKIP_RETURN_CODE 77 TIMEOUT 1800)
  set_tests_properties(gpu sanitizer package PROPERTIES RESOURCE_LOCK gpu)
endif()
