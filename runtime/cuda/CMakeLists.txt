file(GLOB sources CONFIGURE_DEPENDS *.cpp)
target_sources(maskforge_runtime PRIVATE ${sources})
target_include_directories(maskforge_runtime SYSTEM PUBLIC ${cuda_include_dirs})
target_compile_definitions(maskforge_runtime PRIVATE MASKFORGE_CUDA_LIBRARY_DIR="${cuda_library_dir}")
