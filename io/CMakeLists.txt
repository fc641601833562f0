find_package(ZLIB REQUIRED)
# libzip's own CMake package fails on distributions that ship its tools apart from the library.
find_path(LIBZIP_INCLUDE_DIR zip.h REQUIRED)
find_library(LIBZIP_LIBRARY zip REQUIRED)

maskforge_add_part(io FOLDERS formats)
target_include_directories(maskforge_io SYSTEM PRIVATE ${LIBZIP_INCLUDE_DIR})
target_link_libraries(maskforge_io
                      PUBLIC maskforge_problem
                      PRIVATE nlohmann_json::nlohmann_json ZLIB::ZLIB ${LIBZIP_LIBRARY})
add_subdirectory(manifest)
