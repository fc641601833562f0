// What the C API's linear layers, quantizers and experts share.
#pragma once

#include "runtime/c_api/c_api.h"

// NOLINTBEGIN(readability-identifier-naming)
struct maskforge_linear {
  maskforge::LinearLayer layer;
};

struct maskforge_weights {
  maskforge::Weights weights;
};
// NOLINTEND(readability-identifier-naming)

namespace maskforge::c_api {

// The options that every layer has.
template <class Options, class Given>
Options common_options(const Given& given) {
  return {.dtype = dtype_from(given.dtype),
          .batches = items_of(given.batches, given.batch_count, "batches"),
          .sm_limit = given.sm_limit,
          .threads = given.threads,
          .tf32 = given.tf32 != 0,
          .name = text_or_empty(given.name)};
}

LinearOptions linear_options_from(const maskforge_linear_options* options);
std::vector<Pass> passes_from(i64 sum);
std::vector<i64> shape_from(i64 rank, const i64* shape);
Values values_from(const maskforge_values* values);

LinearOperands operands_from(const maskforge_linear_operands& given);
ForwardOperands operands_from(const maskforge_forward_operands& given);
InputGradientOperands operands_from(const maskforge_input_gradient_operands& given);
WeightGradientOperands operands_from(const maskforge_weight_gradient_operands& given);

// Calls a method of the handle's layer with the caller's operands, and `more` after them.
template <class Handle, class Method, class Given, class... More>
maskforge_status launch(const Handle* handle, Method method, const Given* operands, More... more) {
  return guarded([&] {
    const Given given = read_struct(operands, "the operands' struct");
    (required(handle, "the layer").layer.*method)(operands_from(given), more...,
                                                  Workspace(given.workspace, given.workspace_bytes),
                                                  static_cast<Stream>(given.stream));
  });
}

template <class... Given>
Weights packed(const maskforge_linear* layer, void* memory, const Given&... values) {
  const LinearLayer& packer = required(layer, "the layer").layer;
  return memory == nullptr ? packer.pack(values...) : packer.pack(values..., memory);
}

}  // namespace maskforge::c_api
