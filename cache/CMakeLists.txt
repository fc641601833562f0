maskforge_add_part(cache
  claim.cpp
  eviction.cpp
  journal.cpp
  location.cpp
  records.cpp
  rows.cpp
  schema.cpp
  sqlite.cpp
  store_open.cpp
  store_read.cpp
  store_upkeep.cpp
  store_write.cpp)
target_link_libraries(maskforge_cache PUBLIC maskforge_problem PRIVATE SQLite::SQLite3)
