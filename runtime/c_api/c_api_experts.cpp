// The C API's experts.
#include "runtime/c_api/c_api_layers.h"

using namespace maskforge;
using namespace maskforge::c_api;

// NOLINTNEXTLINE(readability-identifier-naming)
struct maskforge_experts {
  Experts layer;
};

maskforge_status maskforge_experts_create(const maskforge_library* library,
                                          const maskforge_mask* const* masks, size_t mask_count,
                                          const maskforge_experts_options* options,
                                          maskforge_experts** experts) {
  return create(experts, [&] {
    const auto own = options_from<ExpertsOptions>(options, "maskforge_experts_options");
    return required(library, "the library").library.experts(masks_from(masks, mask_count), own);
  });
}

maskforge_status maskforge_experts_refresh(const maskforge_experts* experts,
                                           maskforge_experts** fresh) {
  return create(fresh, [&] { return required(experts, "the layer").layer.refresh(); });
}

maskforge_status maskforge_experts_get_info(const maskforge_experts* experts, int32_t pass,
                                            maskforge_experts_info* info) {
  return guarded([&] {
    write_struct(
        info, {.kernel_count =
                   kernels_of(required(experts, "the layer").layer, one_pass<Pass>(pass)).size()});
  });
}

maskforge_status maskforge_experts_get_kernel(const maskforge_experts* experts, int32_t pass,
                                              size_t index, maskforge_kernel_info* info) {
  return guarded([&] {
    describe(kernels_of(required(experts, "the layer").layer, one_pass<Pass>(pass)), index, info);
  });
}

maskforge_status maskforge_experts_get_workspace_bytes(const maskforge_experts* experts,
                                                       int64_t batch, size_t* bytes) {
  return guarded([&] {
    required(bytes, "bytes") = required(experts, "the layer").layer.workspace_bytes(batch);
  });
}

maskforge_status maskforge_experts_forward(const maskforge_experts* experts,
                                           const maskforge_forward_operands* operands,
                                           const int32_t* ends) {
  return launch(experts, &Experts::forward, operands, ends);
}

maskforge_status maskforge_experts_input_gradient(const maskforge_experts* experts,
                                                  const maskforge_input_gradient_operands* operands,
                                                  const int32_t* ends) {
  return launch(experts, &Experts::input_gradient, operands, ends);
}

maskforge_status maskforge_experts_weight_gradient(
    const maskforge_experts* experts, const maskforge_weight_gradient_operands* operands,
    const int32_t* ends) {
  return launch(experts, &Experts::weight_gradient, operands, ends);
}

void maskforge_experts_destroy(maskforge_experts* experts) { delete experts; }
