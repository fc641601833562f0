// The C API's layers.
#include "runtime/c_api/c_api_layers.h"

using namespace maskforge;
using namespace maskforge::c_api;

// NOLINTBEGIN(readability-identifier-naming)
struct maskforge_live {
  LiveLinear layer;
};
// NOLINTEND(readability-identifier-naming)

namespace {

std::optional<i64> stride_from(i64 stride) {
  if (stride == 0) return std::nullopt;
  return stride == MASKFORGE_BROADCAST ? 0 : stride;
}

}  // namespace

namespace maskforge::c_api {

std::vector<Mask> masks_from(const maskforge_mask* const* handles, size_t count) {
  std::vector<Mask> masks;
  for (const maskforge_mask* handle : items_of(handles, count, "masks"))
    masks.push_back(required(handle, "a mask").mask);
  return masks;
}

std::vector<i64> shape_from(i64 rank, const i64* shape) {
  if (rank != 2 && rank != 3)
    refuse("the values' rank is {}; use 2 for the dense matrix, or 3 for blocks", rank);
  return {shape, shape + rank};
}

Values values_from(const maskforge_values* values) {
  const auto given = read_struct(values, "maskforge_values");
  std::vector<i64> shape = shape_from(given.rank, given.shape);
  return {given.data, dtype_from(given.dtype), std::move(shape)};
}

LinearOperands operands_from(const maskforge_linear_operands& given) {
  return {
      .x = given.x,
      .weights = required(given.weights, "run: weights").weights,
      .bias = given.bias,
      .residual = given.residual,
      .y = given.y,
      .batch = given.batch,
      .x_stride = stride_from(given.x_stride),
      .residual_stride = stride_from(given.residual_stride),
      .y_stride = stride_from(given.y_stride),
      .chained = given.chained != 0,
      .x_scales = given.x_scales,
      .y_scales = given.y_scales,
      .x_scales_stride = stride_from(given.x_scales_stride),
      .y_scales_stride = stride_from(given.y_scales_stride),
      .norm = {given.norm_weight, given.norm_bias, unless_zero(given.epsilon), given.normed,
               stride_from(given.normed_stride)},
      .rope = {given.cos, given.sin, stride_from(given.rope_stride), given.q_weight, given.k_weight,
               given.slots, given.key_cache, given.value_cache, given.cache_slots},
      .deferred = {given.next_weight, given.weighted, given.y_statistics, given.x_statistics}};
}

ForwardOperands operands_from(const maskforge_forward_operands& given) {
  return {.x = given.x,
          .values = given.values,
          .bias = given.bias,
          .y = given.y,
          .batch = given.batch,
          .x_stride = stride_from(given.x_stride),
          .y_stride = stride_from(given.y_stride)};
}

InputGradientOperands operands_from(const maskforge_input_gradient_operands& given) {
  return {.dy = given.dy,
          .values = given.values,
          .dx = given.dx,
          .batch = given.batch,
          .dy_stride = stride_from(given.dy_stride),
          .dx_stride = stride_from(given.dx_stride)};
}

WeightGradientOperands operands_from(const maskforge_weight_gradient_operands& given) {
  return {.x = given.x,
          .dy = given.dy,
          .dw = given.dw,
          .batch = given.batch,
          .x_stride = stride_from(given.x_stride),
          .dy_stride = stride_from(given.dy_stride),
          .accumulate = given.accumulate != 0};
}

}  // namespace maskforge::c_api

maskforge_status maskforge_linear_create(const maskforge_library* library,
                                         const maskforge_mask* mask,
                                         const maskforge_linear_options* options,
                                         maskforge_linear** layer) {
  return create(layer, [&] {
    const auto own = options_from<LinearOptions>(options, "maskforge_linear_options");
    return required(library, "the library").library.linear(required(mask, "the mask").mask, own);
  });
}

maskforge_status maskforge_linear_create_gated(const maskforge_library* library,
                                               const maskforge_mask* gate, const maskforge_mask* up,
                                               const maskforge_linear_options* options,
                                               maskforge_linear** layer) {
  return create(layer, [&] {
    return required(library, "the library")
        .library.gated_linear(required(gate, "the gate").mask, required(up, "up").mask,
                              options_from<LinearOptions>(options, "maskforge_linear_options"));
  });
}

maskforge_status maskforge_linear_refresh(const maskforge_linear* layer, maskforge_linear** fresh) {
  return create(fresh, [&] { return required(layer, "the layer").layer.refresh(); });
}

maskforge_status maskforge_linear_get_info(const maskforge_linear* layer,
                                           maskforge_linear_info* info) {
  return guarded([&] {
    const LinearLayer& own = required(layer, "the layer").layer;
    write_struct(info, {.weights_bytes = own.weights_bytes(),
                        .workspace_bytes = own.workspace_bytes(),
                        .kernel_count = own.kernels().size()});
  });
}

maskforge_status maskforge_linear_get_workspace_bytes(const maskforge_linear* layer, int64_t batch,
                                                      size_t* bytes) {
  return guarded([&] {
    required(bytes, "bytes") = required(layer, "the layer").layer.workspace_bytes(batch);
  });
}

maskforge_status maskforge_linear_get_kernel(const maskforge_linear* layer, size_t index,
                                             maskforge_kernel_info* info) {
  return guarded([&] { describe(required(layer, "the layer").layer.kernels(), index, info); });
}

maskforge_status maskforge_linear_pack(const maskforge_linear* layer,
                                       const maskforge_values* values, void* memory,
                                       maskforge_weights** weights) {
  return create(weights, [&] { return packed(layer, memory, values_from(values)); });
}

maskforge_status maskforge_linear_pack_gated(const maskforge_linear* layer,
                                             const maskforge_values* gate,
                                             const maskforge_values* up, void* memory,
                                             maskforge_weights** weights) {
  return create(weights, [&] { return packed(layer, memory, values_from(gate), values_from(up)); });
}

maskforge_status maskforge_linear_run(const maskforge_linear* layer,
                                      const maskforge_linear_operands* operands) {
  return launch(layer, &LinearLayer::run, operands);
}

void maskforge_linear_destroy(maskforge_linear* layer) { delete layer; }
void maskforge_weights_destroy(maskforge_weights* weights) { delete weights; }

maskforge_status maskforge_live_create(const maskforge_library* library, const maskforge_mask* mask,
                                       const maskforge_live_options* options,
                                       maskforge_live** layer) {
  return create(layer, [&] {
    auto own = options_from<LiveLinearOptions>(options, "maskforge_live_options");
    own.capacity = unless_zero(read_struct(options, "").capacity);
    return required(library, "the library")
        .library.live_linear(required(mask, "the mask").mask, own);
  });
}

maskforge_status maskforge_live_refresh(const maskforge_live* layer, maskforge_live** fresh) {
  return create(fresh, [&] { return required(layer, "the layer").layer.refresh(); });
}

maskforge_status maskforge_live_get_info(const maskforge_live* layer, int32_t pass,
                                         maskforge_live_info* info) {
  return guarded([&] {
    const LiveLinear& own = required(layer, "the layer").layer;
    write_struct(info, {.capacity = own.capacity(),
                        .workspace_bytes = own.workspace_bytes(one_pass<Pass>(pass)),
                        .kernel_count = kernels_of(own, one_pass<Pass>(pass)).size()});
  });
}

maskforge_status maskforge_live_get_kernel(const maskforge_live* layer, int32_t pass, size_t index,
                                           maskforge_kernel_info* info) {
  return guarded([&] {
    describe(kernels_of(required(layer, "the layer").layer, one_pass<Pass>(pass)), index, info);
  });
}

maskforge_status maskforge_live_set_mask(maskforge_live* layer, const maskforge_mask* mask) {
  return guarded(
      [&] { required(layer, "the layer").layer.set_mask(required(mask, "the mask").mask); });
}

maskforge_status maskforge_live_set_mask_slots(maskforge_live* layer, const maskforge_mask* mask,
                                               const int32_t* slots) {
  return guarded([&] {
    const Mask& own = required(mask, "the mask").mask;
    required(layer, "the layer").layer.set_mask(own, items_of(slots, own.blocks(), "slots"));
  });
}

maskforge_status maskforge_live_forward(const maskforge_live* layer,
                                        const maskforge_forward_operands* operands) {
  return launch(layer, &LiveLinear::forward, operands);
}

maskforge_status maskforge_live_input_gradient(const maskforge_live* layer,
                                               const maskforge_input_gradient_operands* operands) {
  return launch(layer, &LiveLinear::input_gradient, operands);
}

maskforge_status maskforge_live_weight_gradient(
    const maskforge_live* layer, const maskforge_weight_gradient_operands* operands) {
  return launch(layer, &LiveLinear::weight_gradient, operands);
}

void maskforge_live_destroy(maskforge_live* layer) { delete layer; }
