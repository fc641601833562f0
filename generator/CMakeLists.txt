maskforge_add_part(generator
  config.cpp
  cublas.cpp
  family.cpp
  fma.cpp
  gather.cpp
  gather/steps.cpp
  kernel_builder.cpp
  linear_family.cpp
  mma.cpp
  panel.cpp
  panel/grouping.cpp
  panel/programs.cpp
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
