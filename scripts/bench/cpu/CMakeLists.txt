add_library(maskforge_cpu_bridge MODULE bridge.cpp)
target_link_libraries(maskforge_cpu_bridge PRIVATE maskforge::maskforge)

add_library(maskforge_cpu_floor MODULE floor.cpp)
target_link_libraries(maskforge_cpu_floor PRIVATE maskforge_runtime)
