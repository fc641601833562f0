/* One entry for the layers of every operation, made for bindings of other languages. Options and
 * operands go by name, so a new one changes nothing here. The rules of maskforge_c.h hold.
 */
#pragma once

/* NOLINTBEGIN(modernize-use-using, readability-identifier-naming) */
#include "maskforge/maskforge_c.h"

#ifdef __cplusplus
extern "C" {
#endif

typedef struct maskforge_layer maskforge_layer;

typedef struct maskforge_layer_info {
  size_t struct_size;
  size_t weights_bytes; /* 0 unless the layer packs its weights */
  size_t kernel_count;  /* 0 unless the layer has the pass */
} maskforge_layer_info;

/* `settings` is a JSON object with a manifest's settings, and perhaps "name" and "capacity":
 * {"op": "gated", "dtype": "bf16", "activation": "silu", "batches": [1, 128]}. */
MASKFORGE_API maskforge_status maskforge_layer_create(const maskforge_library* library,
                                                      const char* settings,
                                                      const maskforge_mask* const* masks,
                                                      size_t mask_count, maskforge_layer** layer);
/* The tuning points that the databases have for that layer's first pass, as their sum: each is a
 * power of two. It compiles nothing, and records no miss. */
MASKFORGE_API maskforge_status maskforge_layer_get_tuned_batches(const maskforge_library* library,
                                                                 const char* settings,
                                                                 const maskforge_mask* const* masks,
                                                                 size_t mask_count, uint64_t* sum);
/* A new layer with the winners that the databases have now. It takes the same weights. */
MASKFORGE_API maskforge_status maskforge_layer_refresh(const maskforge_layer* layer,
                                                       maskforge_layer** fresh);
/* A pass is "forward", "input_gradient", "weight_gradient", "backward" or "decode". */
MASKFORGE_API maskforge_status maskforge_layer_get_info(const maskforge_layer* layer,
                                                        const char* pass,
                                                        maskforge_layer_info* info);
MASKFORGE_API maskforge_status maskforge_layer_get_kernel(const maskforge_layer* layer,
                                                          const char* pass, size_t index,
                                                          maskforge_kernel_info* info);
/* For a live layer. `slots` is null, or as in maskforge_live_set_mask_slots. */
MASKFORGE_API maskforge_status maskforge_layer_set_masks(maskforge_layer* layer,
                                                         const maskforge_mask* const* masks,
                                                         size_t mask_count, const int32_t* slots);
/* As maskforge_linear_pack, with the values of each mask. */
MASKFORGE_API maskforge_status maskforge_layer_pack(const maskforge_layer* layer,
                                                    const maskforge_values* const* values,
                                                    size_t count, void* memory,
                                                    maskforge_weights** weights);
MASKFORGE_API maskforge_status maskforge_layer_pack_quantized(
    const maskforge_layer* layer, const maskforge_quantized_values* values, void* memory,
    maskforge_weights** weights);
MASKFORGE_API void maskforge_layer_destroy(maskforge_layer* layer);

/* A pass of a layer, with the operands that its caller will give, in the caller's order. */
typedef struct maskforge_binding maskforge_binding;

typedef union maskforge_operand {
  const void* pointer;
  int64_t integer;
  double real;
} maskforge_operand;

/* `names` are parted by spaces: "stream workspace workspace_bytes weights batch x y". An operand
 * that is left out has its default. One that is given is taken as it is, even a stride of 0. */
MASKFORGE_API maskforge_status maskforge_layer_bind(const maskforge_layer* layer, const char* pass,
                                                    const char* names, maskforge_binding** binding);
/* Reads only sizes. The result is enough for smaller ones too. */
MASKFORGE_API maskforge_status maskforge_binding_get_workspace_bytes(
    const maskforge_binding* binding, const maskforge_operand* operands, size_t* bytes);
MASKFORGE_API maskforge_status maskforge_binding_launch(const maskforge_binding* binding,
                                                        const maskforge_operand* operands);
MASKFORGE_API void maskforge_binding_destroy(maskforge_binding* binding);

#ifdef __cplusplus
}
#endif
/* NOLINTEND(modernize-use-using, readability-identifier-naming) */
