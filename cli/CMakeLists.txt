find_package(PNG 1.6.29 REQUIRED)

maskforge_add_part(cli
  advise_command.cpp
  command.cpp
  csv.cpp
  db_common.cpp
  db_export.cpp
  db_upkeep.cpp
  db_view.cpp
  doctor_command.cpp
  emit_command.cpp
  explain_command.cpp
  flags.cpp
  layers.cpp
  mask_commands.cpp
  mask_make_command.cpp
  mask_summary.cpp
  model.cpp
  output.cpp
  picture.cpp
  run_command.cpp
  serve_command.cpp
  shard_balance.cpp
  tune_children.cpp
  tune_command.cpp
  tune_inputs.cpp
  tune_report.cpp
  tune_setup.cpp)
target_link_libraries(maskforge_cli
                      PUBLIC maskforge_tuner
                      PRIVATE CLI11::CLI11 nlohmann_json::nlohmann_json PNG::PNG)
add_subdirectory(report)

add_executable(maskforge_command main.cpp)
target_link_libraries(maskforge_command PRIVATE maskforge_cli)
set_target_properties(maskforge_command PROPERTIES OUTPUT_NAME maskforge)
