maskforge_add_part(base)
target_include_directories(maskforge_base SYSTEM PRIVATE ${XXHASH_INCLUDE_DIR})
target_link_libraries(maskforge_base PUBLIC fmt::fmt PRIVATE nlohmann_json::nlohmann_json)
