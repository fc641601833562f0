maskforge_add_part(problem FOLDERS mask ops reference weights)
target_link_libraries(maskforge_problem
                      PUBLIC maskforge_base
                      PRIVATE nlohmann_json::nlohmann_json Threads::Threads)
