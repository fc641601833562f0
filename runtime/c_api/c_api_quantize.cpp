// The C API's quantizers.
#include "problem/mask/mask_ops.h"
#include "problem/weights/quantized.h"
#include "runtime/c_api/c_api_layers.h"

using namespace maskforge;
using namespace maskforge::c_api;

QuantizedValues c_api::quantized_from(const maskforge_quantized_values* values, const Mask& mask) {
  const auto given = read_struct(values, "maskforge_quantized_values");
  std::vector<i64> shape = shape_from(given.rank, given.shape);
  const i64 count = is_dense("the codes", mask, shape) ? shape[0] * shape[1] : stored_values(mask);
  return {static_cast<Quantization>(given.quantization),
          given.group,
          std::move(shape),
          items_of(given.codes, count, "codes"),
          items_of(given.scales, given.scale_count, "scales"),
          items_of(given.zero_points, given.zero_points == nullptr ? 0 : given.scale_count, "")};
}

namespace {

// An array of results, and where the caller wants it.
template <class T>
struct Delivery {
  const std::vector<T>& items;
  T* place;
  std::string_view name;
};

// Writes all or none.
template <class... T>
void deliver(const Delivery<T>&... each) {
  ((each.items.empty() ? void() : void(required(each.place, each.name))), ...);
  (std::ranges::copy(each.items, each.place), ...);
}

}  // namespace

maskforge_status maskforge_quantize(const maskforge_mask* mask, const maskforge_values* values,
                                    const maskforge_linear_options* options, uint8_t* codes,
                                    float* scales, uint8_t* zero_points) {
  return guarded([&] {
    const QuantizedValues made =
        quantize(required(mask, "the mask").mask, values_from(values),
                 options_from<LinearOptions>(options, "maskforge_linear_options"));
    deliver<uint8_t, float, uint8_t>({made.codes, codes, "codes"}, {made.scales, scales, "scales"},
                                     {made.zero_points, zero_points, "zero_points"});
  });
}

maskforge_status maskforge_dequantize(const maskforge_mask* mask,
                                      const maskforge_quantized_values* values, int32_t dtype,
                                      float* weights) {
  return guarded([&] {
    const Mask& own = required(mask, "the mask").mask;
    deliver<float>(
        {dequantize(own, quantized_from(values, own), dtype_from(dtype)), weights, "weights"});
  });
}

maskforge_status maskforge_quantize_activations(const maskforge_values* values, uint8_t* codes,
                                                float* scales) {
  return guarded([&] {
    const Fp8Activations made = quantize_activations(values_from(values));
    deliver<uint8_t, float>({made.codes, codes, "codes"}, {made.scales, scales, "scales"});
  });
}

maskforge_status maskforge_dequantize_activations(maskforge_shape shape, const uint8_t* codes,
                                                  const float* scales, float* values) {
  return guarded([&] {
    check_activations_shape({shape.rows, shape.cols});
    const Fp8Activations given{
        {shape.rows, shape.cols},
        items_of(codes, shape.rows * shape.cols, "codes"),
        items_of(scales, shape.rows * ceil_div(shape.cols, Linear::kFp8Group), "scales")};
    deliver<float>({dequantize(given), values, "values"});
  });
}

maskforge_status maskforge_linear_pack_quantized(const maskforge_linear* layer,
                                                 const maskforge_quantized_values* values,
                                                 void* memory, maskforge_weights** weights) {
  return create(weights, [&] {
    return packed(layer, memory, quantized_from(values, required(layer, "the layer").layer.mask()));
  });
}
