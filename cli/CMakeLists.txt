find_package(PNG 1.6.29 REQUIRED)

maskforge_add_part(cli FOLDERS db mask tune)
target_link_libraries(maskforge_cli
                      PUBLIC maskforge_tuner maskforge_manifest
                      PRIVATE CLI11::CLI11 nlohmann_json::nlohmann_json PNG::PNG)
add_subdirectory(report)

add_executable(maskforge_command main.cpp)
target_link_libraries(maskforge_command PRIVATE maskforge_cli)
set_target_properties(maskforge_command PROPERTIES OUTPUT_NAME maskforge)
