maskforge_add_part(generator
  attention/family.cpp
  attention/schedule.cpp
  attention/side.cpp
  attention_decode.cpp
  attention_mma.cpp
  attention_wgmma.cpp
  config.cpp
  cublas.cpp
  family.cpp
  fma.cpp
  gather.cpp
  gather/steps.cpp
  gradient_family.cpp
  grouped.cpp
  kernel_builder.cpp
  linear_family.cpp
  mma.cpp
  outer.cpp
  outer/cover.cpp
  outer/jobs.cpp
  outer_fma.cpp
  outer_mma.cpp
  panel.cpp
  panel/grouping.cpp
  panel/programs.cpp
  panel/room.cpp
  panel/schedule.cpp
  panel/space.cpp
  panel/turns.cpp
  pieces/cutter.cpp
  pieces/space.cpp
  plan.cpp
  stream.cpp
  strip.cpp
  tensor_maps.cpp
  tiling.cpp)
target_link_libraries(maskforge_generator
                      PUBLIC maskforge_problem maskforge_templates
                      PRIVATE nlohmann_json::nlohmann_json)

file(GLOB cpu_sources CONFIGURE_DEPENDS cpu/*.cpp)
target_sources(maskforge_generator PRIVATE ${cpu_sources} ${CMAKE_CURRENT_BINARY_DIR}/version.cpp)

# A change to these makes winners stale, since today's code packs weights and plans live layers for
# their stored binaries. The LLVM module sets the options of its compiler.
file(GLOB_RECURSE hashed CONFIGURE_DEPENDS *.cpp *.h)
foreach(file IN ITEMS layout.cpp linear.cpp mask_ops.cpp parts.cpp quantized.cpp quantized_layout.h
                      row_grouping.cpp transposed.cpp)
  list(APPEND hashed ${PROJECT_SOURCE_DIR}/problem/${file})
endforeach()
list(APPEND hashed ${PROJECT_SOURCE_DIR}/jit/module.cpp)
add_custom_command(
  OUTPUT version.cpp
  COMMAND ${CMAKE_COMMAND} "-DFILES=${hashed}" -DOUTPUT=version.cpp
          -P ${PROJECT_SOURCE_DIR}/cmake/generator_hash.cmake
  DEPENDS ${hashed} ${PROJECT_SOURCE_DIR}/cmake/generator_hash.cmake
  VERBATIM)
