include(CMakePackageConfigHelpers)

set(package_dir ${CMAKE_INSTALL_LIBDIR}/cmake/maskforge)
install(TARGETS maskforge EXPORT maskforge)
install(TARGETS maskforge_command)
install(DIRECTORY include/maskforge TYPE INCLUDE)
install(FILES LICENSE TYPE DOC)
install(EXPORT maskforge NAMESPACE maskforge:: FILE maskforgeConfig.cmake
        DESTINATION ${package_dir})
write_basic_package_version_file(maskforgeConfigVersion.cmake COMPATIBILITY SameMinorVersion)
install(FILES ${PROJECT_BINARY_DIR}/maskforgeConfigVersion.cmake DESTINATION ${package_dir})
