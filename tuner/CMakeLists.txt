maskforge_add_part(tuner
  bench.cpp
  builder.cpp
  likeness.cpp
  problem_tuner.cpp
  protocol.cpp
  search.cpp
  tuner.cpp
  worker.cpp
  worker_client.cpp)
target_link_libraries(maskforge_tuner PUBLIC maskforge_runtime PRIVATE nlohmann_json::nlohmann_json)
