find_package(ZLIB REQUIRED)
find_path(ISAL_INCLUDE_DIR isa-l/igzip_lib.h REQUIRED)
find_library(ISAL_LIBRARY isal REQUIRED)

maskforge_add_part(io FOLDERS formats)
target_include_directories(maskforge_io SYSTEM PRIVATE ${ISAL_INCLUDE_DIR})
target_link_libraries(maskforge_io
                      PUBLIC maskforge_problem
                      PRIVATE nlohmann_json::nlohmann_json Threads::Threads ZLIB::ZLIB ${ISAL_LIBRARY})
add_subdirectory(manifest)
