file(GLOB_RECURSE headers CONFIGURE_DEPENDS ${CMAKE_CURRENT_SOURCE_DIR}/*.cuh)
list(APPEND headers ${PROJECT_SOURCE_DIR}/include/maskforge/enums.h)
add_custom_command(
  OUTPUT embedded.cpp
  COMMAND ${CMAKE_COMMAND} -DROOT=${PROJECT_SOURCE_DIR} "-DFILES=${headers}" -DOUTPUT=embedded.cpp
          -P ${PROJECT_SOURCE_DIR}/cmake/embed.cmake
  DEPENDS ${headers} ${PROJECT_SOURCE_DIR}/cmake/embed.cmake
  VERBATIM)
maskforge_add_part(templates ${CMAKE_CURRENT_BINARY_DIR}/embedded.cpp)
