maskforge_add_part(runtime
  attention_call.cpp
  attention_host.cpp
  attention_layer.cpp
  databases.cpp
  device.cpp
  engine.cpp
  engine_choice.cpp
  experts.cpp
  fork_guard.cpp
  layout_choice.cpp
  library.cpp
  linear_call.cpp
  linear_layer.cpp
  live_kernels.cpp
  live_linear.cpp
  loader.cpp
  miss_file.cpp
  operand_checks.cpp
  process.cpp
  shared_library.cpp
  shortlist.cpp
  stored_winner.cpp
  training_call.cpp
  tune_request.cpp)
file(RELATIVE_PATH libdir_to_bindir ${CMAKE_INSTALL_FULL_LIBDIR} ${CMAKE_INSTALL_FULL_BINDIR})
target_compile_definitions(maskforge_runtime PRIVATE MASKFORGE_VERSION="${PROJECT_VERSION}"
                           MASKFORGE_LIBDIR_TO_BINDIR="${libdir_to_bindir}")
target_compile_definitions(maskforge_runtime PUBLIC MASKFORGE_HAS_CUDA=$<BOOL:${MASKFORGE_HAS_CUDA}>)
if(MASKFORGE_HAS_CUDA)
  add_subdirectory(cuda)
endif()
target_link_libraries(maskforge_runtime
                      PUBLIC maskforge_generator maskforge_cache Threads::Threads
                      PRIVATE nlohmann_json::nlohmann_json ${CMAKE_DL_LIBS})

# The library that users link: the public API of the parts, and nothing else of them.
add_library(maskforge SHARED c_api.cpp c_api_attention.cpp c_api_experts.cpp c_api_layers.cpp
            c_api_quantize.cpp)
add_library(maskforge::maskforge ALIAS maskforge)
target_sources(maskforge PRIVATE $<TARGET_OBJECTS:maskforge_runtime> $<TARGET_OBJECTS:maskforge_problem>)
target_link_libraries(maskforge PRIVATE maskforge_runtime)
# It is never unloaded, since the CPU back end's threads sleep in its code.
target_link_options(maskforge PRIVATE LINKER:--no-undefined LINKER:-z,nodelete
                    LINKER:--version-script=${CMAKE_CURRENT_SOURCE_DIR}/exports.map)
target_include_directories(maskforge PUBLIC $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>
                           $<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}>)
target_compile_features(maskforge PUBLIC cxx_std_20)
# Callers lay out the option structs, which gain fields, so each minor version has its own ABI.
set_target_properties(maskforge PROPERTIES VERSION ${PROJECT_VERSION}
                      SOVERSION ${PROJECT_VERSION_MAJOR}.${PROJECT_VERSION_MINOR})
