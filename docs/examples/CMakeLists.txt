cmake_minimum_required(VERSION 3.25)
project(maskforge_examples LANGUAGES CXX)

if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()
if(NOT TARGET maskforge::maskforge)
  find_package(maskforge REQUIRED)
endif()

add_executable(layer_on_cpu layer_on_cpu.cpp)
target_link_libraries(layer_on_cpu PRIVATE maskforge::maskforge)

find_package(CUDAToolkit QUIET)
if(CUDAToolkit_FOUND)
  add_executable(model_in_graph model_in_graph.cpp)
  target_link_libraries(model_in_graph PRIVATE maskforge::maskforge CUDA::cudart_static)
endif()
