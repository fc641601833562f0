// What the C API's layers and quantizers share.
#pragma once

#include <bit>

#include "problem/ops/attention.h"
#include "problem/ops/layer_spec.h"
#include "problem/ops/training.h"
#include "runtime/c_api/c_api.h"
#include "runtime/layers/internal.h"
#include "runtime/layers/layer_core.h"

// NOLINTBEGIN(readability-identifier-naming)
struct maskforge_linear {
  maskforge::LinearLayer layer;
};

struct maskforge_weights {
  maskforge::Weights weights;
};
// NOLINTEND(readability-identifier-naming)

namespace maskforge::c_api {

// Passes are bits.
template <class Enum>
std::vector<Enum> passes_from(i64 sum) {
  constexpr int kCount = Names<Enum>::kNames.size();
  if (sum >> kCount != 0) refuse("{} is no sum of passes", sum);
  std::vector<Enum> passes;
  for (int pass = 0; pass < kCount; ++pass) {
    if ((sum >> pass & 1) != 0) passes.push_back(static_cast<Enum>(pass));
  }
  return passes;
}

template <class Enum>
Enum one_pass(i32 bit) {
  if (!std::has_single_bit(static_cast<u32>(bit))) refuse("{} is not one pass", bit);
  return passes_from<Enum>(bit).front();
}

// The C++ options with the fields of a caller's struct. Those that are zero keep their defaults.
template <class Options, class Given>
Options options_from(const Given* options, std::string_view name) {
  const Given given = read_struct(options, name);
  Options own{.batches = items_of(given.batches, given.batch_count, "batches"),
              .name = text_or_empty(given.name)};
  const auto copy = [&](std::string_view key, auto member, const FieldInfo& /*info*/) {
    if constexpr (requires { member(own).assign(text_or_empty(member(given))); }) {
      member(own) = text_or_empty(member(given));
    } else if constexpr (requires {
                           member(own);
                           member(given);
                         }) {
      using Value = std::remove_reference_t<decltype(member(own))>;
      const i64 number = member(given);
      if (number == 0) return;
      if (number != static_cast<i32>(number))
        refuse("{} is {}, which is out of range", key, number);
      if constexpr (requires { member(own).clear(); }) {
        member(own) = passes_from<typename Value::value_type>(number);
      } else {
        member(own) = static_cast<Value>(static_cast<i32>(number));
      }
    }
  };
  LayerSpec::fields(copy);
  LinearParameters::fields(copy);
  AttentionParameters::fields(copy);
  own.dtype = dtype_from(given.dtype);
  return own;
}

std::vector<Mask> masks_from(const maskforge_mask* const* handles, size_t count);
QuantizedValues quantized_from(const maskforge_quantized_values* values, const Mask& mask);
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

// They last as long as the layer, as the strings that `describe` hands out must.
template <class Layer, class OwnPass>
const std::vector<KernelInfo>& kernels_of(const Layer& layer, OwnPass pass) {
  return Internal::core(layer).kernels(pass_as<LayerPass>(pass));
}

}  // namespace maskforge::c_api
