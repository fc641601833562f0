maskforge_add_part(cache)
target_link_libraries(maskforge_cache PUBLIC maskforge_problem PRIVATE SQLite::SQLite3)
