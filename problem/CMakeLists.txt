find_package(ZLIB REQUIRED)
find_path(ISAL_INCLUDE_DIR isa-l/igzip_lib.h REQUIRED)
find_library(ISAL_LIBRARY isal REQUIRED)

maskforge_add_part(problem
  assembly.cpp
  attention.cpp
  attention_bounds.cpp
  attention_reference.cpp
  basics.cpp
  block_detection.cpp
  checkpoint.cpp
  dtype.cpp
  experts.cpp
  experts_reference.cpp
  file_writing.cpp
  files.cpp
  formats/array.cpp
  formats/deflate.cpp
  formats/entries.cpp
  formats/fields.cpp
  formats/grid_edges.cpp
  formats/grid_frame.cpp
  formats/grid_line.cpp
  formats/json.cpp
  formats/lines.cpp
  formats/matrix_market.cpp
  formats/npy.cpp
  formats/npz.cpp
  formats/pickle.cpp
  formats/safetensors.cpp
  formats/smtx.cpp
  formats/text_grid.cpp
  formats/value_check.cpp
  formats/zip.cpp
  hash.cpp
  layer_parts.cpp
  layer_settings.cpp
  layout.cpp
  limits.cpp
  linear.cpp
  linear_reference.cpp
  manifest.cpp
  mask.cpp
  mask_codec.cpp
  mask_ops.cpp
  matrix.cpp
  matrix_file.cpp
  operation.cpp
  parts.cpp
  patterns/attention.cpp
  patterns/builder.cpp
  patterns/graphs.cpp
  patterns/random.cpp
  patterns/structured.cpp
  pruning.cpp
  quantize.cpp
  quantized.cpp
  quantized_reference.cpp
  reference.cpp
  row_grouping.cpp
  slots.cpp
  sparse_matrix.cpp
  spellings.cpp
  stored_layer.cpp
  target.cpp
  test_case.cpp
  training.cpp
  transposed.cpp
  weight_gradient.cpp)
target_include_directories(maskforge_problem SYSTEM PRIVATE ${XXHASH_INCLUDE_DIR} ${ISAL_INCLUDE_DIR})
target_link_libraries(maskforge_problem PRIVATE Threads::Threads)
target_link_libraries(maskforge_problem
                      PUBLIC fmt::fmt
                      PRIVATE nlohmann_json::nlohmann_json ZLIB::ZLIB ${ISAL_LIBRARY})
