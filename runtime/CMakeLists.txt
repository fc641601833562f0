maskforge_add_part(runtime FOLDERS engine layers os)
file(RELATIVE_PATH libdir_to_bindir ${CMAKE_INSTALL_FULL_LIBDIR} ${CMAKE_INSTALL_FULL_BINDIR})
target_compile_definitions(maskforge_runtime PRIVATE MASKFORGE_VERSION="${PROJECT_VERSION}"
                           MASKFORGE_LIBDIR_TO_BINDIR="${libdir_to_bindir}")
target_compile_definitions(maskforge_runtime PUBLIC MASKFORGE_HAS_CUDA=$<BOOL:${MASKFORGE_HAS_CUDA}>)
if(MASKFORGE_HAS_CUDA)
  add_subdirectory(cuda)
endif()
target_link_libraries(maskforge_runtime
                      PUBLIC maskforge_generator maskforge_cache maskforge_io Threads::Threads
                      PRIVATE nlohmann_json::nlohmann_json ${CMAKE_DL_LIBS})

# The library that users link: the public API of the parts, and nothing else of them.
file(GLOB c_api CONFIGURE_DEPENDS c_api/*.cpp xla/*.cpp)
add_library(maskforge SHARED ${c_api})
add_library(maskforge::maskforge ALIAS maskforge)
foreach(part base problem io runtime)
  target_sources(maskforge PRIVATE $<TARGET_OBJECTS:maskforge_${part}>)
endforeach()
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
