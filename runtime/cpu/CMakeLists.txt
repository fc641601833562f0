target_sources(maskforge_runtime PRIVATE cores.cpp device.cpp executable.cpp host.cpp llvm.cpp
               thread_pool.cpp)
file(RELATIVE_PATH bindir_to_libdir ${CMAKE_INSTALL_FULL_BINDIR} ${CMAKE_INSTALL_FULL_LIBDIR})
target_compile_definitions(maskforge_runtime PRIVATE MASKFORGE_BINDIR_TO_LIBDIR="${bindir_to_libdir}")
