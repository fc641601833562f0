maskforge_add_part(problem
  basics.cpp
  dtype.cpp
  files.cpp
  formats/npy.cpp
  formats/text_grid.cpp
  hash.cpp
  layout.cpp
  limits.cpp
  linear.cpp
  linear_reference.cpp
  mask.cpp
  mask_codec.cpp
  mask_ops.cpp
  matrix.cpp
  matrix_file.cpp
  operation.cpp
  patterns.cpp
  target.cpp
  test_case.cpp)
target_include_directories(maskforge_problem SYSTEM PRIVATE ${XXHASH_INCLUDE_DIR})
target_link_libraries(maskforge_problem PUBLIC fmt::fmt PRIVATE nlohmann_json::nlohmann_json)
