maskforge_add_part(tuner
  audit.cpp
  bench.cpp
  builder.cpp
  guess.cpp
  likeness.cpp
  problem_tuner.cpp
  protocol.cpp
  search.cpp
  service.cpp
  standard.cpp
  thread_tie.cpp
  transfer.cpp
  tuner.cpp
  worker.cpp
  worker_client.cpp)
target_link_libraries(maskforge_tuner PUBLIC maskforge_runtime PRIVATE nlohmann_json::nlohmann_json)
