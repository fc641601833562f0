/* The C API of attention. It mirrors maskforge/attention.h, and follows the rules of maskforge_c.h.
 */
#pragma once

/* NOLINTBEGIN(modernize-use-using, readability-identifier-naming) */
#include "maskforge/maskforge_c.h"

#ifdef __cplusplus
extern "C" {
#endif

enum {
  MASKFORGE_ATTENTION_FORWARD = 1,
  MASKFORGE_ATTENTION_BACKWARD = 2,
  MASKFORGE_ATTENTION_DECODE = 4
};
enum { MASKFORGE_MASKS_BAKED, MASKFORGE_MASKS_LIVE, MASKFORGE_MASKS_ON_DEVICE };

typedef struct maskforge_attention maskforge_attention;

typedef struct maskforge_attention_options {
  size_t struct_size;
  const char* name;
  const int64_t* batches;
  size_t batch_count;
  int32_t dtype;
  int32_t sm_limit;
  int32_t threads;
  int32_t heads;     /* has no default */
  int32_t key_heads; /* by default `heads` */
  int32_t head_size; /* has no default */
  int32_t causal;
  int32_t align_last;
  int64_t window;
  int64_t sinks;
  int32_t source;
  int32_t passes;  /* a sum of MASKFORGE_ATTENTION_FORWARD and the others; by default that one */
  int32_t queries; /* by default 1 */
  int32_t page_size;
  int64_t chained;
  int64_t starts;
  const char* mod;
  int64_t full_lists;
  int64_t value_size;
} maskforge_attention_options;

typedef struct maskforge_attention_info {
  size_t struct_size;
  size_t kernel_count;
} maskforge_attention_info;

/* If all three strides are 0, it is contiguous. */
typedef struct maskforge_attention_tensor {
  const void* data; /* written through, if it is an output of the pass */
  int64_t sequence_stride;
  int64_t head_stride;
  int64_t token_stride;
} maskforge_attention_tensor;

typedef struct maskforge_block_lists {
  const int32_t* counts;
  const int32_t* indices;
  int64_t pitch;
  int64_t per_sequence;
} maskforge_block_lists;

typedef struct maskforge_transposed_lists {
  const int32_t* starts;
  const int32_t* indices;
  int64_t entries;
} maskforge_transposed_lists;

typedef struct maskforge_mod_tensor {
  const void* data;
  int64_t sizes[4];
  int64_t strides[4];
} maskforge_mod_tensor;

/* A pass ignores the fields of the others. */
typedef struct maskforge_attention_operands {
  size_t struct_size;
  void* stream;
  void* workspace;
  size_t workspace_bytes;

  int64_t sequences;
  int64_t queries;
  int64_t keys;
  int64_t packed;
  int64_t query_tokens;
  int64_t key_tokens;
  const int32_t* query_lengths;
  const int32_t* key_lengths;

  maskforge_attention_tensor q;
  maskforge_attention_tensor k;
  maskforge_attention_tensor v;
  maskforge_attention_tensor o;
  void* lse;
  double scale;
  maskforge_block_lists lists;

  /* Decoding */
  const int32_t* page_table;
  int64_t page_table_pitch;
  int64_t pages;

  /* The backward pass */
  maskforge_attention_tensor d_o;
  maskforge_attention_tensor dq;
  maskforge_attention_tensor dk;
  maskforge_attention_tensor dv;
  const void* d_lse;
  maskforge_transposed_lists transposed_lists;

  int64_t chained; /* decoding */

  const int32_t* query_starts;
  const int32_t* key_starts;

  /* Mods */
  maskforge_block_lists full_lists;
  maskforge_transposed_lists transposed_full_lists;
  const maskforge_mod_tensor* mod_tensors;
  size_t mod_tensor_count;
  const double* mod_numbers;
  size_t mod_number_count;
  void* d_sinks; /* backward */
} maskforge_attention_operands;

MASKFORGE_API maskforge_status maskforge_attention_create(
    const maskforge_library* library, const maskforge_mask* const* masks, size_t mask_count,
    const maskforge_attention_options* options, maskforge_attention** layer);
MASKFORGE_API maskforge_status maskforge_attention_refresh(const maskforge_attention* layer,
                                                           maskforge_attention** fresh);
/* `pass` is one of the three. One that was not requested has no kernels. */
MASKFORGE_API maskforge_status maskforge_attention_get_info(const maskforge_attention* layer,
                                                            int32_t pass,
                                                            maskforge_attention_info* info);
MASKFORGE_API maskforge_status maskforge_attention_get_kernel(const maskforge_attention* layer,
                                                              int32_t pass, size_t index,
                                                              maskforge_kernel_info* info);
/* Reads only the operands' sizes, from `sequences` to `key_tokens`. */
MASKFORGE_API maskforge_status maskforge_attention_get_workspace_bytes(
    const maskforge_attention* layer, int32_t pass, const maskforge_attention_operands* operands,
    size_t* bytes);
MASKFORGE_API maskforge_status maskforge_attention_set_masks(maskforge_attention* layer,
                                                             const maskforge_mask* const* masks,
                                                             size_t mask_count);
MASKFORGE_API maskforge_status maskforge_attention_forward(
    const maskforge_attention* layer, const maskforge_attention_operands* operands);
MASKFORGE_API maskforge_status maskforge_attention_backward(
    const maskforge_attention* layer, const maskforge_attention_operands* operands);
MASKFORGE_API maskforge_status maskforge_attention_decode(
    const maskforge_attention* layer, const maskforge_attention_operands* operands);
MASKFORGE_API void maskforge_attention_destroy(maskforge_attention* layer);

#ifdef __cplusplus
}
#endif
/* NOLINTEND(modernize-use-using, readability-identifier-naming) */
