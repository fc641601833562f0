maskforge_add_part(generator ${CMAKE_CURRENT_BINARY_DIR}/version.cpp FOLDERS cpu cuda)
target_link_libraries(maskforge_generator
                      PUBLIC maskforge_problem maskforge_templates
                      PRIVATE nlohmann_json::nlohmann_json)

# A change to these makes winners stale, since today's code packs weights and plans live layers for
# their stored binaries. The LLVM module sets the options of its compiler.
file(GLOB_RECURSE hashed CONFIGURE_DEPENDS *.cpp *.h)
foreach(file IN ITEMS mask/mask_ops.cpp mask/row_grouping.cpp mask/transposed.cpp ops/linear.cpp
                      ops/parts.cpp weights/layout.cpp weights/quantized.cpp
                      weights/quantized_layout.h)
  list(APPEND hashed ${PROJECT_SOURCE_DIR}/problem/${file})
endforeach()
list(APPEND hashed ${PROJECT_SOURCE_DIR}/runtime/cpu/jit/module.cpp)
add_custom_command(
  OUTPUT version.cpp
  COMMAND ${CMAKE_COMMAND} "-DFILES=${hashed}" -DOUTPUT=version.cpp
          -P ${PROJECT_SOURCE_DIR}/cmake/generator_hash.cmake
  DEPENDS ${hashed} ${PROJECT_SOURCE_DIR}/cmake/generator_hash.cmake
  VERBATIM)
