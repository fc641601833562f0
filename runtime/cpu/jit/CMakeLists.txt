# The host program may hold another LLVM, so this one is linked statically and exports nothing.
add_library(maskforge_llvm MODULE module.cpp)
llvm_map_components_to_libnames(llvm_libraries asmparser orcjit nativecodegen)
target_link_libraries(maskforge_llvm PRIVATE ${llvm_libraries})
target_include_directories(maskforge_llvm PRIVATE ${PROJECT_SOURCE_DIR})
target_include_directories(maskforge_llvm SYSTEM PRIVATE ${LLVM_INCLUDE_DIRS})
target_compile_options(maskforge_llvm PRIVATE $<$<NOT:$<BOOL:${LLVM_ENABLE_RTTI}>>:-fno-rtti>)
target_link_options(maskforge_llvm PRIVATE LINKER:--no-undefined LINKER:--as-needed
                    LINKER:--gc-sections $<$<CONFIG:Release>:LINKER:--strip-all>
                    LINKER:--version-script=${CMAKE_CURRENT_SOURCE_DIR}/exports.map)

add_dependencies(maskforge maskforge_llvm)
add_dependencies(maskforge_command maskforge_llvm)
install(TARGETS maskforge_llvm LIBRARY DESTINATION ${CMAKE_INSTALL_LIBDIR})
