// The C API's errors, masks, matrices and libraries.
#include "runtime/c_api/c_api.h"

#include "base/limits.h"
#include "io/matrix_file.h"
#include "problem/mask/block_detection.h"
#include "runtime/cpu/cores.h"
#include "runtime/layers/internal.h"

struct maskforge_matrix {  // NOLINT(readability-identifier-naming)
  maskforge::SparseMatrix matrix;
};

namespace maskforge::c_api {
namespace {

thread_local std::string last_error;

maskforge_status record(maskforge_status status, const char* message) noexcept {
  try {
    last_error = message;
  } catch (const std::bad_alloc&) {
    last_error.clear();
  }
  return status;
}

Shape from_c(maskforge_shape shape) { return {shape.rows, shape.cols}; }
patterns::Volume from_c(maskforge_volume sides) {
  return {sides.frames, sides.height, sides.width};
}
maskforge_shape to_c(Shape shape) { return {shape.rows, shape.cols}; }

std::filesystem::path path_from(const char* file) { return &required(file, "the file's name"); }

LoadOptions load_options(const maskforge_load_options* given) {
  const auto options = read_struct_or_defaults(given, "maskforge_load_options");
  const Shape block = from_c(options.block);
  return {block == Shape{} ? OptionalShape() : block, options.grid != 0, options.transpose != 0};
}

Mask generate(const maskforge_pattern& pattern) {
  const std::string_view name = &required(pattern.name, "the pattern's name");
  const Shape shape = from_c(pattern.shape);
  const Shape block = from_c(pattern.block);
  const i64 count = pattern.count;
  if (name == "uniform") return patterns::uniform(shape, block, pattern.share, pattern.seed);
  if (name == "equal_rows") return patterns::equal_rows(shape, block, pattern.share, pattern.seed);
  if (name == "banded") return patterns::banded(shape, block, count);
  if (name == "block_diagonal") return patterns::block_diagonal(shape, block, count);
  if (name == "barabasi_albert")
    return patterns::barabasi_albert(shape, block, count, pattern.seed);
  if (name == "watts_strogatz")
    return patterns::watts_strogatz(shape, block, count, pattern.share, pattern.seed);
  if (name == "butterfly") return patterns::butterfly(shape, block, count);
  if (name == "causal") return patterns::causal(shape, block);
  if (name == "sliding_window")
    return patterns::sliding_window(shape, block, count, pattern.globals);
  if (name == "strided") return patterns::strided(shape, block, count);
  if (name == "longformer") return patterns::longformer(shape, block, count, pattern.globals);
  if (name == "bigbird") {
    return patterns::bigbird(shape, block, count, pattern.globals, pattern.random_blocks,
                             pattern.seed);
  }
  if (name == "sliding_tile") {
    return patterns::sliding_tile(shape, block, from_c(pattern.video), from_c(pattern.tile),
                                  from_c(pattern.window));
  }
  if (name == "radial") return patterns::radial(shape, block, from_c(pattern.video), count);
  refuse("unknown pattern {}", excerpt(name));
}

}  // namespace

maskforge_status record_error() noexcept {
  try {
    throw;
  } catch (const InputError& error) {
    return record(MASKFORGE_INPUT_ERROR, error.what());
  } catch (const MissError& error) {
    return record(MASKFORGE_MISS, error.what());
  } catch (const std::bad_alloc&) {
    return record(MASKFORGE_OUT_OF_HOST_MEMORY, "out of memory");
  } catch (const std::exception& error) {
    return record(MASKFORGE_ERROR, error.what());
  } catch (...) {
    return record(MASKFORGE_ERROR, "unknown error");
  }
}

std::size_t declared_size(const void* given, std::string_view name) {
  constexpr std::size_t kLargest = 4096;
  const std::size_t size = required(static_cast<const std::size_t*>(given), name);
  if (size <= sizeof size || size > kLargest) {
    refuse("{} has a struct_size of {}; set it to the struct's sizeof", name, size);
  }
  return size;
}

DType dtype_from(i32 number) {
  if (number < MASKFORGE_F16 || number > MASKFORGE_F64) {
    refuse("the dtype is {}; use MASKFORGE_F16, _BF16, _F32 or _F64", number);
  }
  return static_cast<DType>(number - MASKFORGE_F16);
}

void describe(const std::vector<KernelInfo>& kernels, std::size_t index,
              maskforge_kernel_info* info) {
  if (index >= kernels.size()) refuse("there is no kernel {} among {}", index, kernels.size());
  const KernelInfo& kernel = kernels[index];
  write_struct(info, {.batch = kernel.batch,
                      .origin = static_cast<i64>(kernel.origin),
                      .family = kernel.family.c_str(),
                      .layout = kernel.layout.c_str(),
                      .time_us = kernel.time_us.value_or(0),
                      .miss = kernel.miss.c_str()});
}

}  // namespace maskforge::c_api

using namespace maskforge;
using namespace maskforge::c_api;

const char* maskforge_last_error() { return last_error.c_str(); }
const char* maskforge_version() { return version(); }

maskforge_status maskforge_mask_create(maskforge_shape shape, maskforge_shape block,
                                       const int64_t* row_start, const int32_t* columns,
                                       maskforge_mask** mask) {
  return create(mask, [&] {
    check_extent("shape", from_c(shape));
    check_extent("block", from_c(block));
    const auto starts = items_of(row_start, ceil_div(shape.rows, block.rows) + 1, "row_start");
    const i64 blocks = std::max<i64>(starts.back(), 0);
    check_blocks(blocks);
    return Mask(from_c(shape), from_c(block), starts, items_of(columns, blocks, "columns"));
  });
}

maskforge_status maskforge_mask_load(const char* file, const maskforge_load_options* options,
                                     maskforge_mask** mask) {
  return create(mask, [&] {
    const std::filesystem::path path = path_from(file);
    const LoadOptions own = load_options(options);
    const Matrix matrix = read_matrix(path, own, Content::pattern);
    return maskforge_mask{naming_file(path, [&] { return mask_of(matrix, own); }),
                          own.grid ? 0 : std::ssize(matrix.columns)};
  });
}

maskforge_status maskforge_mask_generate(const maskforge_pattern* pattern, maskforge_mask** mask) {
  return create(mask, [&] { return generate(read_struct(pattern, "maskforge_pattern")); });
}

maskforge_status maskforge_tile_order(const maskforge_volume* video, const maskforge_volume* tile,
                                      int64_t* order, int64_t count) {
  return guarded([&] {
    const std::vector<i64> tokens = patterns::tile_order(from_c(required(video, "the video")),
                                                         from_c(required(tile, "the tile")));
    if (count != std::ssize(tokens))
      refuse("the order has room for {} tokens, but the video has {}", count, tokens.size());
    std::ranges::copy(tokens, &required(order, "the order"));
  });
}

maskforge_status maskforge_mask_save(const maskforge_mask* mask, const char* file, int32_t grid) {
  return guarded([&] { write_mask(path_from(file), required(mask, "the mask").mask, grid != 0); });
}

maskforge_status maskforge_mask_detect_block(const maskforge_mask* elements, int32_t weighted,
                                             maskforge_shape* block) {
  return guarded([&] {
    const Mask& mask = required(elements, "the mask").mask;
    if (mask.block() != Shape{1, 1}) {
      refuse("the mask has blocks of {} already, and not 1x1", to_string(mask.block()));
    }
    required(block, "the block") =
        to_c(weighted != 0 ? natural_block_of_weights(mask) : natural_block(mask));
  });
}

maskforge_status maskforge_detect_block_of_runs(maskforge_shape shape, const int64_t* row_start,
                                                const int32_t* bounds, int32_t weighted,
                                                maskforge_shape* block) {
  return guarded([&] {
    check_extent("shape", from_c(shape));
    const auto starts = items_of(row_start, shape.rows + 1, "row_start");
    const i64 count = std::max<i64>(starts.back(), 0);
    check_entries(count / 2);
    if (count > 0) required(bounds, "bounds");
    const Runs runs(from_c(shape), starts, std::span(bounds, count));
    required(block, "the block") =
        to_c(weighted != 0 ? natural_block_of_weights(runs) : natural_block(runs));
  });
}

maskforge_status maskforge_mask_get_info(const maskforge_mask* mask, maskforge_mask_info* info) {
  return guarded([&] {
    const Mask& own = required(mask, "the mask").mask;
    write_struct(info, {.shape = to_c(own.shape()),
                        .block = to_c(own.block()),
                        .grid = to_c(own.grid()),
                        .blocks = own.blocks(),
                        .row_start = own.row_start().data(),
                        .columns = own.columns().data(),
                        .hash = own.hash().c_str(),
                        .entries = mask->entries});
  });
}

void maskforge_mask_destroy(maskforge_mask* mask) { delete mask; }

maskforge_status maskforge_matrix_load(const char* file, const maskforge_load_options* options,
                                       int32_t dtype, maskforge_matrix** matrix) {
  return create(matrix, [&] {
    return SparseMatrix::load(path_from(file), load_options(options),
                              dtype == 0 ? std::nullopt : std::optional(dtype_from(dtype)));
  });
}

maskforge_status maskforge_matrix_copy_mask(const maskforge_matrix* matrix, maskforge_mask** mask) {
  return create(mask, [&] { return required(matrix, "the matrix").matrix.mask(); });
}

maskforge_status maskforge_matrix_get_values(const maskforge_matrix* matrix,
                                             maskforge_values* values) {
  return guarded([&] {
    const Values own = required(matrix, "the matrix").matrix.values();
    write_struct(values, {.data = own.data,
                          .dtype = MASKFORGE_F16 + static_cast<i32>(own.dtype),
                          .rank = 3,
                          .shape = {own.shape[0], own.shape[1], own.shape[2]}});
  });
}

void maskforge_matrix_destroy(maskforge_matrix* matrix) { delete matrix; }

maskforge_status maskforge_library_create(const maskforge_library_options* options,
                                          maskforge_library** library) {
  return create(library, [&] {
    const auto given = read_struct_or_defaults(options, "maskforge_library_options");
    if (given.on_miss < MASKFORGE_ON_MISS_HEURISTIC || given.on_miss > MASKFORGE_ON_MISS_FAIL) {
      refuse("on_miss is {}; use MASKFORGE_ON_MISS_HEURISTIC, _TUNE or _FAIL", given.on_miss);
    }
    LibraryOptions own{.database = text_or_empty(given.database),
                       .device = text_or_empty(given.device),
                       .on_miss = static_cast<MissPolicy>(given.on_miss),
                       .miss_file = text_or_empty(given.miss_file)};
    for (const char* file : items_of(given.read_only_databases, given.read_only_database_count,
                                     "read_only_databases")) {
      own.read_only_databases.push_back(path_from(file));
    }
    const Library made(own);
    return maskforge_library{made, made.device()};
  });
}

maskforge_status maskforge_library_get_device(const maskforge_library* library,
                                              const char** device) {
  return guarded(
      [&] { required(device, "the device") = required(library, "the library").device.c_str(); });
}

maskforge_status maskforge_library_synchronize(const maskforge_library* library) {
  return guarded(
      [&] { Internal::engine(required(library, "the library").library)->device().synchronize(); });
}

void maskforge_library_destroy(maskforge_library* library) { delete library; }

maskforge_status maskforge_thread_unpin() { return guarded(cpu::unpin_thread); }
