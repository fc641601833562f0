# The operators that an AOTInductor package needs in a process without Python. This is a project of
# its own, since it must be built against the user's PyTorch. docs/export.md is the manual.
cmake_minimum_required(VERSION 3.25)
project(maskforge_torch LANGUAGES CXX)

# PyTorch's own package would ask for a CUDA toolkit, which nothing here needs.
find_path(TORCH_INCLUDE torch/library.h REQUIRED)
find_library(TORCH_ALL torch REQUIRED)  # packages ask for it
find_library(TORCH_CPU torch_cpu REQUIRED)
find_library(TORCH_C10 c10 REQUIRED)
find_library(MASKFORGE_LIBRARY maskforge REQUIRED)

add_library(maskforge_torch SHARED operators.cpp)
target_compile_features(maskforge_torch PUBLIC cxx_std_20)
target_include_directories(maskforge_torch SYSTEM PUBLIC ${TORCH_INCLUDE})
target_include_directories(maskforge_torch PRIVATE ../include)
target_link_libraries(maskforge_torch PUBLIC ${TORCH_ALL} ${TORCH_CPU} ${TORCH_C10}
                      PRIVATE ${MASKFORGE_LIBRARY} ${CMAKE_DL_LIBS})
# A program calls none of its functions, and the linker would drop it.
target_link_options(maskforge_torch INTERFACE LINKER:--no-as-needed,--allow-shlib-undefined)

add_executable(run_package EXCLUDE_FROM_ALL run_package.cpp)
target_link_libraries(run_package PRIVATE maskforge_torch)
