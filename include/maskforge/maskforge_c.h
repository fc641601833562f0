/* The C API. Each part mirrors a class of the C++ API, whose header has the details.
 *
 * - A function that can fail returns a status, and then leaves its outputs as they were.
 * - A struct starts with its own size, so that later releases can add fields at its end. Zero is
 *   every other field's default: `{.struct_size = sizeof options, .dtype = MASKFORGE_F32}`.
 * - Handles may be destroyed in any order, and a null handle may be destroyed.
 * - Pointers that a handle gives out are valid as long as the handle.
 */
#pragma once

/* NOLINTBEGIN(modernize-use-using, readability-identifier-naming) */
#include <stddef.h>
#include <stdint.h>

#include "maskforge/export.h"

#ifdef __cplusplus
extern "C" {
#endif

typedef int32_t maskforge_status;
enum {
  MASKFORGE_OK = 0,
  MASKFORGE_ERROR = 1,
  MASKFORGE_INPUT_ERROR = 2, /* the caller's file, shape, type or argument is wrong */
  MASKFORGE_MISS = 3,        /* under MASKFORGE_ON_MISS_FAIL */
  MASKFORGE_OUT_OF_HOST_MEMORY = 4,
};

/* The message of the calling thread's last failure, valid until its next one. */
MASKFORGE_API const char* maskforge_last_error(void);
MASKFORGE_API const char* maskforge_version(void);

/* A type has no default. */
enum { MASKFORGE_F16 = 1, MASKFORGE_BF16, MASKFORGE_F32, MASKFORGE_F64 };
enum {
  MASKFORGE_NO_ACTIVATION,
  MASKFORGE_RELU,
  MASKFORGE_GELU,
  MASKFORGE_GELU_TANH,
  MASKFORGE_SILU,
  MASKFORGE_RELU2,
};
enum { MASKFORGE_NO_NORM, MASKFORGE_RMS_NORM, MASKFORGE_LAYER_NORM };
enum { MASKFORGE_NO_QUANTIZATION, MASKFORGE_FP8, MASKFORGE_INT8, MASKFORGE_INT4 };
enum { MASKFORGE_ON_MISS_HEURISTIC, MASKFORGE_ON_MISS_TUNE, MASKFORGE_ON_MISS_FAIL };
enum {
  MASKFORGE_ORIGIN_TUNED,
  MASKFORGE_ORIGIN_RECOMPILED,
  MASKFORGE_ORIGIN_BORROWED,
  MASKFORGE_ORIGIN_HEURISTIC,
  MASKFORGE_ORIGIN_UNMEASURED
};
enum { MASKFORGE_FORWARD = 1, MASKFORGE_INPUT_GRADIENT = 2, MASKFORGE_WEIGHT_GRADIENT = 4 };

/* A stride of 0 stands for the row's length. This one reads the same row for the whole batch. */
enum { MASKFORGE_BROADCAST = -1 };

typedef struct maskforge_shape {
  int64_t rows;
  int64_t cols;
} maskforge_shape;

/* Masks */

typedef struct maskforge_mask maskforge_mask;

typedef struct maskforge_mask_info {
  size_t struct_size;
  maskforge_shape shape;
  maskforge_shape block;
  maskforge_shape grid;
  int64_t blocks;
  const int64_t* row_start; /* grid.rows + 1 */
  const int32_t* columns;   /* blocks */
  const char* hash;
  int64_t entries; /* of the matrix that it was loaded from; 0 for a grid, or with no file */
} maskforge_mask_info;

typedef struct maskforge_load_options {
  size_t struct_size;
  maskforge_shape block; /* by default the file's own, else detected */
  int32_t grid;
  int32_t transpose;
} maskforge_load_options;

/* `row_start` has one item for each block row, and one more, which counts the `columns`. */
MASKFORGE_API maskforge_status maskforge_mask_create(maskforge_shape shape, maskforge_shape block,
                                                     const int64_t* row_start,
                                                     const int32_t* columns, maskforge_mask** mask);
/* `options` may be null. */
MASKFORGE_API maskforge_status maskforge_mask_load(const char* file,
                                                   const maskforge_load_options* options,
                                                   maskforge_mask** mask);
/* In the format that the extension names: elements, or with `grid` one entry for each block. */
MASKFORGE_API maskforge_status maskforge_mask_save(const maskforge_mask* mask, const char* file,
                                                   int32_t grid);
/* The block shape of a mask in blocks of 1x1. With `weighted`, chance zeros are allowed for. */
MASKFORGE_API maskforge_status maskforge_mask_detect_block(const maskforge_mask* elements,
                                                           int32_t weighted,
                                                           maskforge_shape* block);
/* The same from each row's runs of stored elements. `bounds` has each run's first column and the
   one after its last, and `row_start` each row's first place in `bounds`, and then their count. */
MASKFORGE_API maskforge_status maskforge_detect_block_of_runs(maskforge_shape shape,
                                                              const int64_t* row_start,
                                                              const int32_t* bounds,
                                                              int32_t weighted,
                                                              maskforge_shape* block);
MASKFORGE_API maskforge_status maskforge_mask_get_info(const maskforge_mask* mask,
                                                       maskforge_mask_info* info);
MASKFORGE_API void maskforge_mask_destroy(maskforge_mask* mask);

typedef struct maskforge_volume {
  int64_t frames;
  int64_t height;
  int64_t width;
} maskforge_volume;

/* A generator of maskforge/patterns.h, by its name. It ignores the fields that it does not take. */
typedef struct maskforge_pattern {
  size_t struct_size;
  const char* name; /* uniform, equal_rows, banded, block_diagonal, barabasi_albert,
                       watts_strogatz, butterfly, causal, sliding_window, strided, longformer,
                       bigbird, sliding_tile or radial */
  maskforge_shape shape;
  maskforge_shape block;
  int64_t count; /* the width, groups, links, levels, window or stride */
  double share;  /* the density, or the probability to rewire */
  uint64_t seed;
  int64_t globals; /* or sinks */
  int64_t random_blocks;
  maskforge_volume video;
  maskforge_volume tile;
  maskforge_volume window; /* of sliding_tile */
} maskforge_pattern;

MASKFORGE_API maskforge_status maskforge_mask_generate(const maskforge_pattern* pattern,
                                                       maskforge_mask** mask);

/* Fills `order`, whose `count` must be that of the video's tokens. */
MASKFORGE_API maskforge_status maskforge_tile_order(const maskforge_volume* video,
                                                    const maskforge_volume* tile, int64_t* order,
                                                    int64_t count);

/* Values */

typedef struct maskforge_values {
  size_t struct_size;
  const void* data;
  int32_t dtype;
  int32_t rank; /* 2 for the dense matrix, 3 for BSR values */
  int64_t shape[3];
} maskforge_values;

typedef struct maskforge_matrix maskforge_matrix;

/* `options` may be null. A `dtype` of 0 keeps the file's. */
MASKFORGE_API maskforge_status maskforge_matrix_load(const char* file,
                                                     const maskforge_load_options* options,
                                                     int32_t dtype, maskforge_matrix** matrix);
/* The mask is the caller's to destroy. */
MASKFORGE_API maskforge_status maskforge_matrix_copy_mask(const maskforge_matrix* matrix,
                                                          maskforge_mask** mask);
MASKFORGE_API maskforge_status maskforge_matrix_get_values(const maskforge_matrix* matrix,
                                                           maskforge_values* values);
MASKFORGE_API void maskforge_matrix_destroy(maskforge_matrix* matrix);

/* Libraries */

typedef struct maskforge_library maskforge_library;

typedef struct maskforge_library_options {
  size_t struct_size;
  const char* database;
  const char* const* read_only_databases;
  size_t read_only_database_count;
  const char* device;
  int64_t on_miss;
  const char* miss_file;
} maskforge_library_options;

/* `options` may be null. */
MASKFORGE_API maskforge_status maskforge_library_create(const maskforge_library_options* options,
                                                        maskforge_library** library);
MASKFORGE_API maskforge_status maskforge_library_get_device(const maskforge_library* library,
                                                            const char** device);
/* Waits for all work on the library's device. */
MASKFORGE_API maskforge_status maskforge_library_synchronize(const maskforge_library* library);
MASKFORGE_API void maskforge_library_destroy(maskforge_library* library);

/* Sets the calling thread's affinity to all the cores that the CPU back end uses, which are more
 * than its own if OpenMP has bound it. A `maskforge tune` that it then starts tunes for those. */
MASKFORGE_API maskforge_status maskforge_thread_unpin(void);

typedef struct maskforge_kernel_info {
  size_t struct_size;
  int64_t batch;
  int64_t origin;
  const char* family;
  const char* layout;
  double time_us;   /* 0 if it was not measured */
  const char* miss; /* empty after a hit */
} maskforge_kernel_info;

/* Layers for inference */

typedef struct maskforge_linear maskforge_linear;
typedef struct maskforge_weights maskforge_weights;

typedef struct maskforge_linear_options {
  size_t struct_size;
  const char* name;
  const int64_t* batches;
  size_t batch_count;
  int32_t dtype;
  int32_t bias;
  int32_t sm_limit;
  int32_t threads;
  int32_t tf32;
  int32_t activation;
  int32_t residual;
  int32_t compact;
  int64_t layouts;
  int32_t quantization;
  int32_t group; /* by default 128 */
  int32_t zero_points;
  int32_t fp8_output;
  int32_t norm;
  int32_t norm_after;
  int32_t rope_heads;
  int32_t rope_key_heads;
  int32_t qk_norm;
  int32_t keep_layout;
  int64_t chained;
  int32_t two_of_four;
  int32_t nonzero_percent;
  int32_t next_norm;
  int32_t norm_deferred;
} maskforge_linear_options;

typedef struct maskforge_linear_info {
  size_t struct_size;
  size_t weights_bytes;
  size_t workspace_bytes;
  size_t kernel_count;
} maskforge_linear_info;

/* In all operands, the workspace is device memory aligned to 256 bytes, and the stream is a
 * cudaStream_t. */
typedef struct maskforge_linear_operands {
  size_t struct_size;
  void* stream;
  void* workspace;
  size_t workspace_bytes;
  int64_t batch;
  const void* x;
  int64_t x_stride;
  const maskforge_weights* weights;
  const void* bias;
  void* y;
  int64_t y_stride;
  const void* residual;
  int64_t residual_stride;
  int64_t chained;
  const float* x_scales;
  int64_t x_scales_stride;
  float* y_scales;
  int64_t y_scales_stride;

  /* As NormOperands, RopeOperands and DeferredOperands of maskforge/linear.h */
  const void* norm_weight;
  const void* norm_bias;
  double epsilon;
  void* normed;
  int64_t normed_stride;
  const void* cos;
  const void* sin;
  int64_t rope_stride;
  const void* q_weight;
  const void* k_weight;
  const int32_t* slots;
  void* key_cache;
  void* value_cache;
  int64_t cache_slots;
  const void* next_weight;
  void* weighted;
  float* y_statistics;
  const float* x_statistics;
} maskforge_linear_operands;

MASKFORGE_API maskforge_status maskforge_linear_create(const maskforge_library* library,
                                                       const maskforge_mask* mask,
                                                       const maskforge_linear_options* options,
                                                       maskforge_linear** layer);
MASKFORGE_API maskforge_status maskforge_linear_create_gated(
    const maskforge_library* library, const maskforge_mask* gate, const maskforge_mask* up,
    const maskforge_linear_options* options, maskforge_linear** layer);
/* A new layer with the winners that the databases have now. It takes the same weights. */
MASKFORGE_API maskforge_status maskforge_linear_refresh(const maskforge_linear* layer,
                                                        maskforge_linear** fresh);
MASKFORGE_API maskforge_status maskforge_linear_get_info(const maskforge_linear* layer,
                                                         maskforge_linear_info* info);
/* For batches up to `batch`. Only with FP8 output can it differ from the info's. */
MASKFORGE_API maskforge_status maskforge_linear_get_workspace_bytes(const maskforge_linear* layer,
                                                                    int64_t batch, size_t* bytes);
MASKFORGE_API maskforge_status maskforge_linear_get_kernel(const maskforge_linear* layer,
                                                           size_t index,
                                                           maskforge_kernel_info* info);
/* Into `weights_bytes` of the caller's `memory`, or if that is null, into memory of their own. */
MASKFORGE_API maskforge_status maskforge_linear_pack(const maskforge_linear* layer,
                                                     const maskforge_values* values, void* memory,
                                                     maskforge_weights** weights);
MASKFORGE_API maskforge_status maskforge_linear_pack_gated(const maskforge_linear* layer,
                                                           const maskforge_values* gate,
                                                           const maskforge_values* up, void* memory,
                                                           maskforge_weights** weights);
MASKFORGE_API maskforge_status maskforge_linear_run(const maskforge_linear* layer,
                                                    const maskforge_linear_operands* operands);
MASKFORGE_API void maskforge_linear_destroy(maskforge_linear* layer);
MASKFORGE_API void maskforge_weights_destroy(maskforge_weights* weights);

/* Quantization. All arrays are in host memory, and have the shapes that maskforge/quantize.h gives.
 */

typedef struct maskforge_quantized_values {
  size_t struct_size;
  int32_t quantization;
  int32_t group; /* of integers */
  int64_t rank;  /* this and the shape are as in maskforge_values */
  int64_t shape[3];
  const uint8_t* codes;
  const float* scales;
  size_t scale_count;
  const uint8_t* zero_points; /* null, or as many as the scales */
} maskforge_quantized_values;

/* For a layer with these options. `zero_points` may be null unless they ask for some. */
MASKFORGE_API maskforge_status maskforge_quantize(const maskforge_mask* mask,
                                                  const maskforge_values* values,
                                                  const maskforge_linear_options* options,
                                                  uint8_t* codes, float* scales,
                                                  uint8_t* zero_points);
MASKFORGE_API maskforge_status maskforge_dequantize(const maskforge_mask* mask,
                                                    const maskforge_quantized_values* values,
                                                    int32_t dtype, float* weights);
MASKFORGE_API maskforge_status maskforge_quantize_activations(const maskforge_values* values,
                                                              uint8_t* codes, float* scales);
MASKFORGE_API maskforge_status maskforge_dequantize_activations(maskforge_shape shape,
                                                                const uint8_t* codes,
                                                                const float* scales, float* values);
MASKFORGE_API maskforge_status maskforge_linear_pack_quantized(
    const maskforge_linear* layer, const maskforge_quantized_values* values, void* memory,
    maskforge_weights** weights);

/* Layers for training */

typedef struct maskforge_live maskforge_live;

typedef struct maskforge_live_options {
  size_t struct_size;
  const char* name;
  const int64_t* batches;
  size_t batch_count;
  int32_t dtype;
  int32_t bias;
  int32_t sm_limit;
  int32_t threads;
  int32_t tf32;
  int32_t f32_gradient;
  int64_t passes;   /* a sum of MASKFORGE_FORWARD and the others; by default all */
  int64_t capacity; /* by default the mask's blocks */
} maskforge_live_options;

typedef struct maskforge_live_info {
  size_t struct_size;
  int64_t capacity;
  size_t workspace_bytes;
  size_t kernel_count;
} maskforge_live_info;

typedef struct maskforge_forward_operands {
  size_t struct_size;
  void* stream;
  void* workspace;
  size_t workspace_bytes;
  int64_t batch;
  const void* x;
  int64_t x_stride;
  const void* values;
  const void* bias;
  void* y;
  int64_t y_stride;
} maskforge_forward_operands;

typedef struct maskforge_input_gradient_operands {
  size_t struct_size;
  void* stream;
  void* workspace;
  size_t workspace_bytes;
  int64_t batch;
  const void* dy;
  int64_t dy_stride;
  const void* values;
  void* dx;
  int64_t dx_stride;
} maskforge_input_gradient_operands;

typedef struct maskforge_weight_gradient_operands {
  size_t struct_size;
  void* stream;
  void* workspace;
  size_t workspace_bytes;
  int64_t batch;
  const void* x;
  int64_t x_stride;
  const void* dy;
  int64_t dy_stride;
  void* dw;
  int64_t accumulate;
} maskforge_weight_gradient_operands;

MASKFORGE_API maskforge_status maskforge_live_create(const maskforge_library* library,
                                                     const maskforge_mask* mask,
                                                     const maskforge_live_options* options,
                                                     maskforge_live** layer);
MASKFORGE_API maskforge_status maskforge_live_refresh(const maskforge_live* layer,
                                                      maskforge_live** fresh);
/* `pass` is one of the three. One that was not requested has no kernels. */
MASKFORGE_API maskforge_status maskforge_live_get_info(const maskforge_live* layer, int32_t pass,
                                                       maskforge_live_info* info);
MASKFORGE_API maskforge_status maskforge_live_get_kernel(const maskforge_live* layer, int32_t pass,
                                                         size_t index, maskforge_kernel_info* info);
MASKFORGE_API maskforge_status maskforge_live_set_mask(maskforge_live* layer,
                                                       const maskforge_mask* mask);
/* `slots` is in the host's memory, and has an entry for each of the mask's blocks. */
MASKFORGE_API maskforge_status maskforge_live_set_mask_slots(maskforge_live* layer,
                                                             const maskforge_mask* mask,
                                                             const int32_t* slots);
MASKFORGE_API maskforge_status maskforge_live_forward(const maskforge_live* layer,
                                                      const maskforge_forward_operands* operands);
MASKFORGE_API maskforge_status maskforge_live_input_gradient(
    const maskforge_live* layer, const maskforge_input_gradient_operands* operands);
MASKFORGE_API maskforge_status maskforge_live_weight_gradient(
    const maskforge_live* layer, const maskforge_weight_gradient_operands* operands);
MASKFORGE_API void maskforge_live_destroy(maskforge_live* layer);

/* Experts. Their operands are a live layer's, and `ends` is in the device's memory. */

typedef struct maskforge_experts maskforge_experts;

typedef struct maskforge_experts_options {
  size_t struct_size;
  const char* name;
  const int64_t* batches;
  size_t batch_count;
  int32_t dtype;
  int32_t gated;
  int32_t sm_limit;
  int32_t threads;
  int32_t tf32;
  int32_t f32_gradient;
  int32_t activation;
  int32_t passes; /* a sum of MASKFORGE_FORWARD and the others; by default only that one */
  int64_t bias;
} maskforge_experts_options;

typedef struct maskforge_experts_info {
  size_t struct_size;
  size_t kernel_count;
} maskforge_experts_info;

MASKFORGE_API maskforge_status maskforge_experts_create(const maskforge_library* library,
                                                        const maskforge_mask* const* masks,
                                                        size_t mask_count,
                                                        const maskforge_experts_options* options,
                                                        maskforge_experts** experts);
MASKFORGE_API maskforge_status maskforge_experts_refresh(const maskforge_experts* experts,
                                                         maskforge_experts** fresh);
MASKFORGE_API maskforge_status maskforge_experts_get_info(const maskforge_experts* experts,
                                                          int32_t pass,
                                                          maskforge_experts_info* info);
MASKFORGE_API maskforge_status maskforge_experts_get_kernel(const maskforge_experts* experts,
                                                            int32_t pass, size_t index,
                                                            maskforge_kernel_info* info);
/* For any pass, at batches up to `batch`. */
MASKFORGE_API maskforge_status maskforge_experts_get_workspace_bytes(
    const maskforge_experts* experts, int64_t batch, size_t* bytes);
MASKFORGE_API maskforge_status maskforge_experts_forward(const maskforge_experts* experts,
                                                         const maskforge_forward_operands* operands,
                                                         const int32_t* ends);
MASKFORGE_API maskforge_status maskforge_experts_input_gradient(
    const maskforge_experts* experts, const maskforge_input_gradient_operands* operands,
    const int32_t* ends);
MASKFORGE_API maskforge_status maskforge_experts_weight_gradient(
    const maskforge_experts* experts, const maskforge_weight_gradient_operands* operands,
    const int32_t* ends);
MASKFORGE_API void maskforge_experts_destroy(maskforge_experts* experts);

#ifdef __cplusplus
}
#endif
/* NOLINTEND(modernize-use-using, readability-identifier-naming) */
