// The C API's experts.
#include <array>

#include "runtime/c_api/c_api_layers.h"

using namespace maskforge;
using namespace maskforge::c_api;

// NOLINTNEXTLINE(readability-identifier-naming)
struct maskforge_experts {
  Experts layer;
  std::array<std::vector<KernelInfo>, kPassCount> kernels;  // own the texts that are given out
};

maskforge_status maskforge_experts_create(const maskforge_library* library,
                                          const maskforge_mask* const* masks, size_t mask_count,
                                          const maskforge_experts_options* options,
                                          maskforge_experts** experts) {
  return create(experts, [&] {
    const auto given = read_struct(options, "maskforge_experts_options");
    auto own = common_options<ExpertsOptions>(given);
    own.gated = given.gated != 0;
    own.activation = static_cast<Activation>(given.activation);
    own.f32_gradient = given.f32_gradient != 0;
    if (given.passes != 0) own.passes = passes_from(given.passes);
    std::vector<Mask> parts;
    for (const maskforge_mask* const mask : items_of(masks, mask_count, "masks"))
      parts.push_back(required(mask, "a mask").mask);
    maskforge_experts made{required(library, "the library").library.experts(parts, own)};
    for (const Pass pass : own.passes)
      made.kernels.at(static_cast<int>(pass)) = made.layer.kernels(pass);
    return made;
  });
}

maskforge_status maskforge_experts_get_info(const maskforge_experts* experts, int32_t pass,
                                            maskforge_experts_info* info) {
  return guarded([&] {
    write_struct(info,
                 {.kernel_count = required(experts, "the layer").kernels[pass_index(pass)].size()});
  });
}

maskforge_status maskforge_experts_get_kernel(const maskforge_experts* experts, int32_t pass,
                                              size_t index, maskforge_kernel_info* info) {
  return guarded(
      [&] { describe(required(experts, "the layer").kernels[pass_index(pass)], index, info); });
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
