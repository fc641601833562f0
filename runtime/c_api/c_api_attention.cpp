// The C API's attention.
#include "maskforge/attention_c.h"
#include "runtime/c_api/c_api_layers.h"

using namespace maskforge;
using namespace maskforge::c_api;

// NOLINTBEGIN(readability-identifier-naming)
struct maskforge_attention {
  AttentionLayer layer;
};
// NOLINTEND(readability-identifier-naming)

namespace {

template <class Pointer>
AttentionTensor<Pointer> tensor_from(const maskforge_attention_tensor& given) {
  AttentionTensor<Pointer> tensor{const_cast<void*>(given.data)};
  if ((given.sequence_stride | given.head_stride | given.token_stride) != 0)
    tensor.strides = {given.sequence_stride, given.head_stride, given.token_stride};
  return tensor;
}

TransposedLists lists_from(const maskforge_transposed_lists& given) {
  return {given.starts, given.indices, given.entries};
}

BlockLists lists_from(const maskforge_block_lists& given) {
  return {given.counts, given.indices, given.pitch, given.per_sequence != 0};
}

std::vector<ModTensor> mod_tensors_from(const maskforge_attention_operands& given) {
  std::vector<ModTensor> tensors;
  for (const auto& each : items_of(given.mod_tensors, given.mod_tensor_count, "mod_tensors"))
    tensors.push_back({each.data, std::to_array(each.sizes), std::to_array(each.strides)});
  return tensors;
}

AttentionOperands operands_from(const maskforge_attention_operands& given) {
  return {.q = tensor_from<const void*>(given.q),
          .k = tensor_from<const void*>(given.k),
          .v = tensor_from<const void*>(given.v),
          .o = tensor_from<void*>(given.o),
          .lse = given.lse,
          .batch = {.sequences = given.sequences,
                    .queries = given.queries,
                    .keys = given.keys,
                    .query_lengths = given.query_lengths,
                    .key_lengths = given.key_lengths,
                    .packed = given.packed != 0,
                    .query_tokens = given.query_tokens,
                    .key_tokens = given.key_tokens,
                    .query_starts = given.query_starts,
                    .key_starts = given.key_starts},
          .scale = unless_zero(given.scale),
          .lists = lists_from(given.lists),
          .chained = given.chained != 0,
          .full_lists = lists_from(given.full_lists),
          .mod_tensors = mod_tensors_from(given),
          .mod_numbers = items_of(given.mod_numbers, given.mod_number_count, "mod_numbers")};
}

// Calls act(layer, operands, workspace, stream).
template <class Act>
maskforge_status with_operands(const maskforge_attention* handle,
                               const maskforge_attention_operands* operands, Act act) {
  return guarded([&] {
    const auto given = read_struct(operands, "maskforge_attention_operands");
    act(required(handle, "the layer").layer, given,
        Workspace(given.workspace, given.workspace_bytes), static_cast<Stream>(given.stream));
  });
}

}  // namespace

maskforge_status maskforge_attention_create(const maskforge_library* library,
                                            const maskforge_mask* const* masks, size_t mask_count,
                                            const maskforge_attention_options* options,
                                            maskforge_attention** layer) {
  return create(layer, [&] {
    auto own = options_from<AttentionOptions>(options, "maskforge_attention_options");
    const auto given = read_struct(options, "");
    own.heads = given.heads;  // these two have no default
    own.head_size = given.head_size;
    return required(library, "the library").library.attention(masks_from(masks, mask_count), own);
  });
}

maskforge_status maskforge_attention_refresh(const maskforge_attention* layer,
                                             maskforge_attention** fresh) {
  return create(fresh, [&] { return required(layer, "the layer").layer.refresh(); });
}

maskforge_status maskforge_attention_get_info(const maskforge_attention* layer, int32_t pass,
                                              maskforge_attention_info* info) {
  return guarded([&] {
    const maskforge_attention& own = required(layer, "the layer");
    write_struct(info,
                 {.kernel_count = kernels_of(own.layer, one_pass<AttentionPass>(pass)).size()});
  });
}

maskforge_status maskforge_attention_get_kernel(const maskforge_attention* layer, int32_t pass,
                                                size_t index, maskforge_kernel_info* info) {
  return guarded([&] {
    describe(kernels_of(required(layer, "the layer").layer, one_pass<AttentionPass>(pass)), index,
             info);
  });
}

maskforge_status maskforge_attention_get_workspace_bytes(
    const maskforge_attention* layer, int32_t pass, const maskforge_attention_operands* operands,
    size_t* bytes) {
  return with_operands(
      layer, operands, [&](const AttentionLayer& own, const auto& given, const auto&... /*rest*/) {
        required(bytes, "the place for the size") =
            own.workspace_bytes(one_pass<AttentionPass>(pass), operands_from(given).batch);
      });
}

maskforge_status maskforge_attention_set_masks(maskforge_attention* layer,
                                               const maskforge_mask* const* masks,
                                               size_t mask_count) {
  return guarded(
      [&] { required(layer, "the layer").layer.set_masks(masks_from(masks, mask_count)); });
}

maskforge_status maskforge_attention_forward(const maskforge_attention* layer,
                                             const maskforge_attention_operands* operands) {
  return with_operands(layer, operands,
                       [](const AttentionLayer& own, const auto& given, const auto&... rest) {
                         own.forward(operands_from(given), rest...);
                       });
}

maskforge_status maskforge_attention_backward(const maskforge_attention* layer,
                                              const maskforge_attention_operands* operands) {
  return with_operands(layer, operands,
                       [](const AttentionLayer& own, const auto& given, const auto&... rest) {
                         const AttentionGradients gradients{
                             .d_o = tensor_from<const void*>(given.d_o),
                             .d_lse = given.d_lse,
                             .dq = tensor_from<void*>(given.dq),
                             .dk = tensor_from<void*>(given.dk),
                             .dv = tensor_from<void*>(given.dv),
                             .transposed_lists = lists_from(given.transposed_lists),
                             .transposed_full_lists = lists_from(given.transposed_full_lists),
                             .d_sinks = given.d_sinks};
                         own.backward(operands_from(given), gradients, rest...);
                       });
}

maskforge_status maskforge_attention_decode(const maskforge_attention* layer,
                                            const maskforge_attention_operands* operands) {
  return with_operands(
      layer, operands, [](const AttentionLayer& own, const auto& given, const auto&... rest) {
        own.decode(operands_from(given), {given.page_table, given.page_table_pitch, given.pages},
                   rest...);
      });
}

void maskforge_attention_destroy(maskforge_attention* layer) { delete layer; }
