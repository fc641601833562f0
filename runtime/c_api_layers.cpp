// The C API's layers.
#include <array>

#include "runtime/c_api.h"

using namespace maskforge;
using namespace maskforge::c_api;

// NOLINTBEGIN(readability-identifier-naming)
struct maskforge_linear {
  LinearLayer layer;
};

struct maskforge_weights {
  Weights weights;
};

struct maskforge_live {
  LiveLinear layer;
  std::array<std::vector<KernelInfo>, kPassCount> kernels;  // own the texts that are given out
};
// NOLINTEND(readability-identifier-naming)

namespace {

// The options that every layer has.
template <class Options, class Given>
Options common_options(const Given& given) {
  return {.dtype = dtype_from(given.dtype),
          .batches = items_of(given.batches, given.batch_count, "batches"),
          .bias = given.bias != 0,
          .sm_limit = given.sm_limit,
          .threads = given.threads,
          .tf32 = given.tf32 != 0,
          .name = text_or_empty(given.name)};
}

std::optional<i64> stride_from(i64 stride) {
  if (stride == 0) return std::nullopt;
  return stride == MASKFORGE_BROADCAST ? 0 : stride;
}

// Calls a method of the layer with the operands that `convert` makes of the caller's.
template <class Handle, class Method, class Given, class Convert>
maskforge_status launch(const Handle* handle, Method method, const Given* operands,
                        Convert convert) {
  return guarded([&] {
    const Given given = read_struct(operands, "the operands' struct");
    (required(handle, "the layer").layer.*method)(convert(given),
                                                  Workspace(given.workspace, given.workspace_bytes),
                                                  static_cast<Stream>(given.stream));
  });
}

}  // namespace

maskforge_status maskforge_linear_create(const maskforge_library* library,
                                         const maskforge_mask* mask,
                                         const maskforge_linear_options* options,
                                         maskforge_linear** layer) {
  return create(layer, [&] {
    const auto given = read_struct(options, "maskforge_linear_options");
    auto own = common_options<LinearOptions>(given);
    own.activation = static_cast<Activation>(given.activation);
    own.residual = given.residual != 0;
    own.compact = given.compact != 0;
    if (given.layouts != 0) own.layouts = given.layouts;
    return required(library, "the library").library.linear(required(mask, "the mask").mask, own);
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

maskforge_status maskforge_linear_get_kernel(const maskforge_linear* layer, size_t index,
                                             maskforge_kernel_info* info) {
  return guarded([&] { describe(required(layer, "the layer").layer.kernels(), index, info); });
}

maskforge_status maskforge_linear_pack(const maskforge_linear* layer,
                                       const maskforge_values* values, void* memory,
                                       maskforge_weights** weights) {
  return create(weights, [&] {
    const auto given = read_struct(values, "maskforge_values");
    if (given.rank != 2 && given.rank != 3) {
      refuse("pack: the rank is {}; use 2 for the dense matrix, or 3 for blocks", given.rank);
    }
    const Values own{given.data, dtype_from(given.dtype), {given.shape, given.shape + given.rank}};
    const LinearLayer& packer = required(layer, "the layer").layer;
    return memory == nullptr ? packer.pack(own) : packer.pack(own, memory);
  });
}

maskforge_status maskforge_linear_run(const maskforge_linear* layer,
                                      const maskforge_linear_operands* operands) {
  return launch(layer, &LinearLayer::run, operands, [](const auto& given) {
    return LinearOperands{.x = given.x,
                          .weights = required(given.weights, "run: weights").weights,
                          .bias = given.bias,
                          .residual = given.residual,
                          .y = given.y,
                          .batch = given.batch,
                          .x_stride = stride_from(given.x_stride),
                          .residual_stride = stride_from(given.residual_stride),
                          .y_stride = stride_from(given.y_stride),
                          .chained = given.chained != 0};
  });
}

void maskforge_linear_destroy(maskforge_linear* layer) { delete layer; }
void maskforge_weights_destroy(maskforge_weights* weights) { delete weights; }

maskforge_status maskforge_live_create(const maskforge_library* library, const maskforge_mask* mask,
                                       const maskforge_live_options* options,
                                       maskforge_live** layer) {
  return create(layer, [&] {
    const auto given = read_struct(options, "maskforge_live_options");
    if (given.passes >> kPassCount != 0) refuse("{} is no sum of passes", given.passes);
    auto own = common_options<LiveLinearOptions>(given);
    own.f32_gradient = given.f32_gradient != 0;
    if (given.capacity != 0) own.capacity = given.capacity;
    if (given.passes != 0) {
      std::erase_if(own.passes,
                    [&](Pass pass) { return (given.passes >> static_cast<int>(pass) & 1) == 0; });
    }
    maskforge_live made{
        required(library, "the library").library.live_linear(required(mask, "the mask").mask, own)};
    for (const Pass pass : own.passes)
      made.kernels[static_cast<int>(pass)] = made.layer.kernels(pass);
    return made;
  });
}

maskforge_status maskforge_live_get_info(const maskforge_live* layer, int32_t pass,
                                         maskforge_live_info* info) {
  return guarded([&] {
    const maskforge_live& own = required(layer, "the layer");
    const int index = pass_index(pass);
    write_struct(info, {.capacity = own.layer.capacity(),
                        .workspace_bytes = own.layer.workspace_bytes(static_cast<Pass>(index)),
                        .kernel_count = own.kernels[index].size()});
  });
}

maskforge_status maskforge_live_get_kernel(const maskforge_live* layer, int32_t pass, size_t index,
                                           maskforge_kernel_info* info) {
  return guarded(
      [&] { describe(required(layer, "the layer").kernels[pass_index(pass)], index, info); });
}

maskforge_status maskforge_live_set_mask(maskforge_live* layer, const maskforge_mask* mask) {
  return guarded(
      [&] { required(layer, "the layer").layer.set_mask(required(mask, "the mask").mask); });
}

maskforge_status maskforge_live_forward(const maskforge_live* layer,
                                        const maskforge_forward_operands* operands) {
  return launch(layer, &LiveLinear::forward, operands, [](const auto& given) {
    return ForwardOperands{.x = given.x,
                           .values = given.values,
                           .bias = given.bias,
                           .y = given.y,
                           .batch = given.batch,
                           .x_stride = stride_from(given.x_stride),
                           .y_stride = stride_from(given.y_stride)};
  });
}

maskforge_status maskforge_live_input_gradient(const maskforge_live* layer,
                                               const maskforge_input_gradient_operands* operands) {
  return launch(layer, &LiveLinear::input_gradient, operands, [](const auto& given) {
    return InputGradientOperands{.dy = given.dy,
                                 .values = given.values,
                                 .dx = given.dx,
                                 .batch = given.batch,
                                 .dy_stride = stride_from(given.dy_stride),
                                 .dx_stride = stride_from(given.dx_stride)};
  });
}

maskforge_status maskforge_live_weight_gradient(
    const maskforge_live* layer, const maskforge_weight_gradient_operands* operands) {
  return launch(layer, &LiveLinear::weight_gradient, operands, [](const auto& given) {
    return WeightGradientOperands{.x = given.x,
                                  .dy = given.dy,
                                  .dw = given.dw,
                                  .batch = given.batch,
                                  .x_stride = stride_from(given.x_stride),
                                  .dy_stride = stride_from(given.dy_stride),
                                  .accumulate = given.accumulate != 0};
  });
}

void maskforge_live_destroy(maskforge_live* layer) { delete layer; }
