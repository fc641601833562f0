# Finds what each back end needs, and says which of them the build leaves out.

set(MASKFORGE_CUDA_WHEELS "" CACHE PATH "A folder made by scripts/cuda-wheels, in place of a toolkit")

# Python's users seldom have a toolkit, and would get a package that cannot use their GPU.
if(SKBUILD AND MASKFORGE_CUDA AND NOT MASKFORGE_CUDA_WHEELS)
  find_package(CUDAToolkit 12 QUIET)
  find_library(cuda_driver libcuda.so.1 PATHS ENV LD_LIBRARY_PATH NO_CACHE)
  if(cuda_driver AND NOT CUDAToolkit_FOUND)
    set(MASKFORGE_CUDA_WHEELS ${PROJECT_BINARY_DIR}/cuda)
    execute_process(COMMAND ${CMAKE_COMMAND} -E env --unset=PYTHONPATH
                            ${PROJECT_SOURCE_DIR}/scripts/cuda-wheels ${MASKFORGE_CUDA_WHEELS}
                    RESULT_VARIABLE failed)
    if(failed)
      message(FATAL_ERROR "This machine has a GPU driver, but CUDA's headers could not be fetched. "
                          "Install the CUDA Toolkit, or give pip -Ccmake.define.MASKFORGE_CUDA=OFF")
    endif()
  endif()
endif()

# Headers only: the driver, NVRTC and cuBLASLt are loaded at run time.
set(MASKFORGE_HAS_CUDA OFF)
if(MASKFORGE_CUDA AND MASKFORGE_CUDA_WHEELS)
  set(MASKFORGE_HAS_CUDA ON)
  set(cuda_include_dirs ${MASKFORGE_CUDA_WHEELS}/include)
  set(cuda_library_dir ${MASKFORGE_CUDA_WHEELS}/lib)
elseif(MASKFORGE_CUDA)
  find_package(CUDAToolkit 12 QUIET)
  set(MASKFORGE_HAS_CUDA ${CUDAToolkit_FOUND})
  set(cuda_include_dirs ${CUDAToolkit_INCLUDE_DIRS})
  set(cuda_library_dir ${CUDAToolkit_LIBRARY_DIR})
endif()
if(MASKFORGE_HAS_CUDA)
  message(STATUS "GPU back end: CUDA from ${cuda_library_dir}")
else()
  message(STATUS "GPU back end: left out, with its tests and example; it needs MASKFORGE_CUDA "
                 "and the CUDA Toolkit 12 or later")
endif()

set(MASKFORGE_HAS_LLVM OFF)
if(MASKFORGE_LLVM)
  enable_language(C)  # LLVM's package probes for C libraries
  # The package matches only its exact version, so the newest is sought and then checked.
  set(CMAKE_FIND_PACKAGE_SORT_ORDER NATURAL)
  set(CMAKE_FIND_PACKAGE_SORT_DIRECTION DEC)
  find_package(LLVM CONFIG QUIET)
  if(LLVM_FOUND AND LLVM_VERSION_MAJOR GREATER_EQUAL 14)
    set(MASKFORGE_HAS_LLVM ON)
  endif()
endif()
if(MASKFORGE_HAS_LLVM)
  message(STATUS "CPU back end: LLVM ${LLVM_PACKAGE_VERSION}")
else()
  message(STATUS "CPU back end: its module and tests are left out; they need MASKFORGE_LLVM and "
                 "LLVM 14 or later")
endif()
