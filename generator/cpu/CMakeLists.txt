file(GLOB sources CONFIGURE_DEPENDS *.cpp *.h)
target_sources(maskforge_generator PRIVATE ${sources} ${CMAKE_CURRENT_BINARY_DIR}/version.cpp)

# These files are to CPU kernels what the templates are to GPU ones: a change makes winners stale.
# So must a change to the layouts, on any device, since weights are packed by today's code.
list(APPEND sources ${PROJECT_SOURCE_DIR}/problem/layout.cpp ${PROJECT_SOURCE_DIR}/problem/row_grouping.cpp)
add_custom_command(
  OUTPUT version.cpp
  COMMAND ${CMAKE_COMMAND} "-DFILES=${sources}" -DOUTPUT=version.cpp
          -P ${PROJECT_SOURCE_DIR}/cmake/cpu_version.cmake
  DEPENDS ${sources} ${PROJECT_SOURCE_DIR}/cmake/cpu_version.cmake
  VERBATIM)
add_custom_target(maskforge_cpu_version DEPENDS version.cpp)
add_dependencies(maskforge_generator maskforge_cpu_version)
