// The operators of exported layers, for inference. Their schemas are those of maskforge.torch.
#include <ATen/ops/arange.h>
#include <ATen/ops/constant_pad_nd.h>
#include <ATen/ops/searchsorted.h>
#include <ATen/ops/stack.h>
#include <torch/library.h>

#include <optional>
#include <tuple>

#include "kernel.h"

namespace maskforge::libtorch {
namespace {

using at::Tensor;
using Optional = std::optional<Tensor>;

// The fields of NAME_format.
enum Field { kBlockRows, kBlockCols, kRows, kExperts, kGated, kQuantization, kGroup, kFields = 9 };

std::vector<int64_t> format_of(const Tensor& stored) {
  TORCH_CHECK(stored.numel() == kFields, "maskforge: the layer's format is unknown");
  return on_host<int64_t>(stored);
}

// The settings that every product has.
std::string settings_of(at::ScalarType type, bool bias) {
  static const std::map<at::ScalarType, std::string> kNames{
      {at::kHalf, "f16"}, {at::kBFloat16, "bf16"}, {at::kFloat, "f32"}, {at::kDouble, "f64"}};
  TORCH_CHECK(kNames.contains(type), "maskforge: no kernel takes ", type);
  return R"("dtype": ")" + kNames.at(type) + (bias ? R"(", "bias": true)" : "\"");
}

// A package's constants never change, so a layer is known by its values' memory while that lives.
template <class Make>
std::shared_ptr<const Kernel> kernel_for(const Tensor& values, const at::Device& device,
                                         const std::string& settings, Make make_kernel) {
  using Key = std::tuple<const void*, const void*, std::string>;
  using Entry = std::pair<c10::weak_intrusive_ptr<c10::StorageImpl>, std::shared_ptr<const Kernel>>;
  static std::mutex mutex;
  static auto& known = *new std::map<Key, Entry>;  // as the libraries, never destroyed
  const Key key{values.storage().unsafeGetStorageImpl(), values.const_data_ptr(),
                device.str() + settings};
  const std::lock_guard lock(mutex);
  if (const auto found = known.find(key); found != known.end()) return found->second.second;
  std::erase_if(known, [](const auto& item) { return item.second.first.expired(); });
  Entry entry{values.storage().getWeakStorageImpl(), make_kernel()};
  return known.emplace(key, std::move(entry)).first->second.second;
}

// The tensor, or a copy that kernels can read.
Tensor readable(const Tensor& tensor, at::ScalarType type, const at::Device& device) {
  TORCH_CHECK(tensor.device() == device, "maskforge: an operand is on ", tensor.device(),
              ", but the input on ", device);
  const Tensor own = tensor.to(type).contiguous();
  return reinterpret_cast<uintptr_t>(own.const_data_ptr()) % 16 == 0 ? own : own.clone();
}

// What every product reads and writes.
struct Operands {
  Operands(const Tensor& input, const Optional& given_bias, int64_t rows)
      : x(readable(input, input.scalar_type(), input.device())),
        bias(given_bias && given_bias->defined()
                 ? readable(*given_bias, x.scalar_type(), x.device())
                 : Tensor()),
        settings(settings_of(x.scalar_type(), bias.defined())) {
    std::vector<int64_t> shape = x.sizes().vec();
    shape.back() = rows;
    y = at::empty(shape, x.options());
  }

  static constexpr const char* kNames = "batch x bias y ";
  std::vector<maskforge_operand> with(std::initializer_list<maskforge_operand> more) const {
    std::vector<maskforge_operand> all{{.integer = x.numel() / x.size(-1)},
                                       {x.const_data_ptr()},
                                       {bias.defined() ? bias.const_data_ptr() : nullptr},
                                       {y.data_ptr()}};
    all.insert(all.end(), more);
    return all;
  }

  void check_fits(const Indices& indices) const {
    TORCH_CHECK(x.size(-1) == indices.shape().cols, "maskforge: the input is ", x.sizes(),
                ", but the layer takes ", indices.shape().cols, " columns");
  }

  Tensor x, bias, y;
  std::string settings;
};

Tensor linear(const Tensor& x, const Optional& weight, const Optional& bias, at::TensorList stored,
              int64_t rows) {
  TORCH_CHECK(weight && stored.size() == 3, "maskforge: the graph is not from torch.export");
  const Operands operands(x, bias, rows);
  const auto kernel = kernel_for(*weight, x.device(), operands.settings, [&] {
    const Indices indices(stored, {weight->size(1), weight->size(2)});
    operands.check_fits(indices);
    const auto masks = indices.masks(rows);
    const std::string live = R"(, "live": true, "capacity": )" + std::to_string(weight->size(0));
    auto made = std::make_shared<Kernel>(x.device(), operands.settings + live, masks,
                                         Operands::kNames + std::string("values"));
    made->set_slots(masks.front().get(), indices.slots());
    return made;
  });
  const Tensor values = readable(*weight, x.scalar_type(), x.device());
  kernel->launch(operands.with({{values.const_data_ptr()}}));
  return operands.y;
}

// `stored` starts with the ends. Unless the gate is fused, an expert is its G above its U.
template <bool kFused>
Tensor grouped_linear(const Tensor& x, const Optional& weight, const Optional& bias,
                      at::TensorList stored, int64_t height, std::optional<std::string_view> gate,
                      int64_t rows) {
  TORCH_CHECK(weight && stored.size() == 5, "maskforge: the graph is not from torch.export");
  const Operands operands(x, bias, rows);
  std::string settings = operands.settings + R"(, "op": "experts")";
  if (kFused && gate) settings += R"(, "gated": true, "activation": ")" + std::string(*gate) + '"';
  const auto kernel = kernel_for(*weight, x.device(), settings, [&] {
    const Indices indices(stored.slice(1), {weight->size(1), weight->size(2)});
    operands.check_fits(indices);
    return std::make_shared<Kernel>(x.device(), settings, indices.masks(kFused ? height : rows),
                                    Operands::kNames + std::string("values ends"));
  });
  const Tensor values = readable(*weight, x.scalar_type(), x.device());
  const Tensor ends = readable(stored[0], at::kInt, x.device());
  kernel->launch(operands.with({{values.const_data_ptr()}, {ends.const_data_ptr()}}));
  return operands.y;
}

Tensor grouped_fused_linear(const Tensor& x, const Tensor& weight, const Optional& bias,
                            at::TensorList stored, int64_t height,
                            std::optional<std::string_view> gate, int64_t rows) {
  return grouped_linear<true>(x, weight, bias, stored, height, gate, rows);
}

Tensor grouped_add_bias(const Tensor& y, const Tensor& bias, at::TensorList stored) {
  const Tensor ends = stored[0].contiguous();
  const Tensor experts = at::searchsorted(ends, at::arange(y.size(0), ends.options()), false, true);
  return at::constant_pad_nd(bias, {0, 0, 0, 1}).index_select(0, experts).add(y);
}

void pack_integers(Kernel& kernel, const std::vector<int64_t>& format, at::TensorList arrays) {
  Tensor bytes = arrays[0].cpu();
  if (format[kQuantization] == MASKFORGE_INT4) {
    bytes = at::stack({bytes.bitwise_and(15), bytes.bitwise_right_shift(4)}, -1).flatten(-2);
    bytes = bytes.narrow(2, 0, format[kBlockCols]);
  }
  const std::vector<uint8_t> codes = on_host<uint8_t>(bytes);
  // The runtime does not fill up a lone expert to whole blocks.
  const bool is_lone = format[kExperts] == 1 && format[kGated] == 0;
  const std::vector<float> scales =
      on_host<float>(is_lone ? arrays[1].narrow(0, 0, format[kRows]) : arrays[1]);
  const auto zero_points = arrays.size() > 2 ? on_host<uint8_t>(arrays[2]) : std::vector<uint8_t>();
  kernel.pack({.struct_size = sizeof(maskforge_quantized_values),
               .quantization = static_cast<int32_t>(format[kQuantization]),
               .group = static_cast<int32_t>(format[kGroup]),
               .rank = 3,
               .shape = {bytes.size(0), bytes.size(1), bytes.size(2)},
               .codes = codes.data(),
               .scales = scales.data(),
               .scale_count = scales.size(),
               .zero_points = zero_points.empty() ? nullptr : zero_points.data()});
}

// Of a layer, or with `ends` of experts.
Tensor quantized_product(const Tensor& x, const Optional& x_scales, const Optional& bias,
                         at::TensorList stored, std::string_view activation, int64_t rows,
                         const Optional& ends) {
  TORCH_CHECK(!x_scales || !x_scales->defined(),
              "maskforge: FP8 layers run only with maskforge.torch; quantize to int8 or int4");
  TORCH_CHECK(stored.size() >= 6, "maskforge: the graph is not from torch.export");
  const Operands operands(x, bias, rows);
  std::string settings = operands.settings + R"(, "activation": ")" + std::string(activation) + '"';
  const auto kernel = kernel_for(stored[4], x.device(), settings, [&] {
    const std::vector<int64_t> format = format_of(stored[3]);
    const Indices indices(stored, {format[kBlockRows], format[kBlockCols]});
    operands.check_fits(indices);
    std::string own = c10::str(R"(, "quantization": "int)",
                               format[kQuantization] == MASKFORGE_INT4 ? 4 : 8, R"(", "group": )",
                               format[kGroup], stored.size() > 6 ? R"(, "zero_points": true)" : "");
    if (ends)
      own += c10::str(R"(, "op": "experts", "gated": )", format[kGated] != 0 ? "true" : "false");
    auto made =
        std::make_shared<Kernel>(x.device(), settings + own, indices.masks(rows),
                                 Operands::kNames + std::string(ends ? "weights ends" : "weights"));
    pack_integers(*made, format, stored.slice(4));
    return made;
  });
  if (ends) {
    const Tensor runs = readable(*ends, at::kInt, x.device());
    kernel->launch(operands.with({{kernel->weights()}, {runs.const_data_ptr()}}));
  } else {
    kernel->launch(operands.with({{kernel->weights()}}));
  }
  return operands.y;
}

std::tuple<Tensor, Tensor> quantized_linear(const Tensor& x, const Optional& x_scales,
                                            const Optional& bias, at::TensorList stored,
                                            std::string_view activation, std::string_view /*dtype*/,
                                            int64_t rows, bool /*fp8_output*/) {
  return {quantized_product(x, x_scales, bias, stored, activation, rows, std::nullopt),
          at::empty({0, 0}, x.options().dtype(at::kFloat))};
}

// `stored` starts with the ends.
Tensor quantized_grouped_linear(const Tensor& x, const Optional& x_scales, const Optional& bias,
                                at::TensorList stored, std::string_view activation,
                                std::string_view /*dtype*/, int64_t rows) {
  return quantized_product(x, x_scales, bias, stored.slice(1), activation, rows, stored[0]);
}

}  // namespace

TORCH_LIBRARY(maskforge, library) {
  const auto define = [&](const std::string& schema, auto function) {
    library.def(schema.c_str(),
                torch::dispatch(c10::DispatchKey::CompositeExplicitAutograd, function));
  };
  const std::string experts = "Tensor[] stored, int height, str? gate, int rows) -> Tensor";
  define("linear(Tensor x, Tensor? weight, Tensor? bias, Tensor[] stored, int rows) -> Tensor",
         linear);
  define("grouped_linear(Tensor x, Tensor? weight, Tensor? bias, " + experts,
         grouped_linear<false>);
  define("grouped_fused_linear(Tensor x, Tensor weight, Tensor? bias, " + experts,
         grouped_fused_linear);
  define("grouped_add_bias(Tensor y, Tensor bias, Tensor[] stored) -> Tensor", grouped_add_bias);
  define(
      "quantized_linear(Tensor x, Tensor? x_scales, Tensor? bias, Tensor[] stored, str activation, "
      "str dtype, int rows, bool fp8_output) -> (Tensor, Tensor)",
      quantized_linear);
  define(
      "quantized_grouped_linear(Tensor x, Tensor? x_scales, Tensor? bias, Tensor[] stored, "
      "str activation, str dtype, int rows) -> Tensor",
      quantized_grouped_linear);
}

}  // namespace maskforge::libtorch
