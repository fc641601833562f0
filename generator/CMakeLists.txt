maskforge_add_part(generator ${CMAKE_CURRENT_BINARY_DIR}/version.cpp FOLDERS cpu cuda)
target_link_libraries(maskforge_generator
                      PUBLIC maskforge_problem maskforge_templates
                      PRIVATE nlohmann_json::nlohmann_json)

# All that a plan or a weight format can depend on. While its hash stays, a stored winner is known
# to be fresh without being planned again.
set(patterns base/* generator/* include/* problem/*)
list(TRANSFORM patterns PREPEND ${PROJECT_SOURCE_DIR}/)
file(GLOB_RECURSE hashed CONFIGURE_DEPENDS ${patterns})
list(FILTER hashed INCLUDE REGEX "\\.(cpp|h)$")
add_custom_command(
  OUTPUT version.cpp
  COMMAND ${CMAKE_COMMAND} "-DFILES=${hashed}" -DOUTPUT=version.cpp
          -P ${PROJECT_SOURCE_DIR}/cmake/generator_hash.cmake
  DEPENDS ${hashed} ${PROJECT_SOURCE_DIR}/cmake/generator_hash.cmake
  VERBATIM)
