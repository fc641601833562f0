file(GLOB sources CONFIGURE_DEPENDS *.cpp)
target_sources(maskforge_runtime PRIVATE ${sources})
target_include_directories(maskforge_runtime SYSTEM PUBLIC ${CUDAToolkit_INCLUDE_DIRS})
