
#include "base/dtype.h"
#include "base/fields.h"
#include "base/json.h"
#include "base/limits.h"
#include "cli/layers.h"
#include "cli/output.h"
#include "io/formats/npy.h"
#include "maskforge/quantize.h"
#include "problem/weights/fine.h"
#include "runtime/layers/internal.h"

namespace maskforge {

constexpr std::string_view noun_of(MissPolicy /*any*/) { return "miss policy"; }
constexpr std::string_view noun_of(Origin /*any*/) { return "origin"; }

namespace cli {
namespace {

struct RunFlags : Command {
  const std::string& input = required("--input", "X.npy", "Batch x inputs");
  const std::string& output = required("-o,--output", "Y.npy", "Written as f32, or as f64 for f64");
  const Text& bias =
      option("--bias", "B.npy", "Added before the activation; if gated, G's and then U's");
  const Text& residual = option("--residual", "R.npy", "Added after the activation");
  const Text& norm_weight = option("--norm-weight", "G.npy", "Of the norm");
  const Text& norm_bias = option("--norm-bias", "B.npy", "Of the norm 'layer'");
  const Text& epsilon = option("--epsilon", "E", "Of the norms, such as 1e-5");
  const Text& x_statistics = option("--x-statistics", "S.npy", "With --norm-deferred: those of X");
  const Text& next_weight =
      option("--next-weight", "G.npy", "With --next-norm: that norm's weight");
  const Text& weighted =
      option("--weighted", "Z.npy", "With --next-norm: write Y times its weight");
  const Text& y_statistics =
      option("--y-statistics", "S.npy", "With --next-norm: write those of Y");
  const Text& cos = option("--cos", "COS.npy", "RoPE: batch x head size");
  const Text& sin = option("--sin", "SIN.npy", "RoPE: batch x head size");
  const Text& q_weight = option("--q-weight", "G.npy", "With --qk-norm: that of a head of Q");
  const Text& k_weight = option("--k-weight", "G.npy", "With --qk-norm: that of a head of K");
  const Text& batches = option("--batch", "M,M,...",
                               "The tuning points; by default the database's, else the input's");
  const std::string& on_miss =
      option_or("--on-miss", "POLICY", "heuristic", all_names<MissPolicy>());
  const Text& miss_file = option("--miss-file", "FILE", "Also append misses to this .jsonl file");
  LayerFlags layer{
      *this,
      "The weights W, outputs x inputs, or G and U; also FILE:TENSOR or MANIFEST:LAYER",
      {"shape", "bias", "residual", "live", "f32_gradient", "passes"},
      kinds(LayerKind::linear, LayerKind::gated)};
  DatabaseFlag database{*this};
  DeviceFlag device{*this};
  const bool& json = json_flag();
};

struct Array {
  std::vector<i64> shape;
  Bytes data;  // in the type that was asked for
};

Bytes converted(ByteView values, DType from, DType to) {
  const i64 count = std::ssize(values) / size_of(from);
  Bytes data(count * size_of(to));
  convert_elements(from, values.data(), to, data.data(), count);
  return data;
}

Array read_array(const std::string& path, DType dtype) {
  const MappedFile file(path);
  return naming_file(path, [&] {
    const ArrayView array = parse_npy(file.bytes());
    return Array{array.shape, converted(bytes_of(array.values()), DType::f64, dtype)};
  });
}

Array read_optional(const Text& path, DType dtype, const std::vector<i64>& shape) {
  if (!path) return {};
  Array array = read_array(*path, dtype);
  if (array.shape != shape) {
    refuse("{}: the shape is {}, but must be {}", printable(*path), shape_text(array.shape),
           shape_text(shape));
  }
  return array;
}

void check_input(const RunFlags& flags, const Array& x, Shape weights) {
  if (!x.shape.empty() && x.shape.back() == weights.cols) return;
  const bool swapped = !x.shape.empty() && x.shape.back() == weights.rows;
  refuse("{} has the shape {}, but the weights are {} (outputs x inputs) and take rows of {}{}",
         printable(flags.input), shape_text(x.shape), to_string(weights), weights.cols,
         !swapped                     ? ""
         : flags.layer.mask.transpose ? "; leave out --transpose"
                                      : "; if they are inputs x outputs, add --transpose");
}

// A manifest says whether its layer has an operand, and a flag names the file.
void check_operand(std::string_view name, bool needed, const Text& file) {
  if (needed && !file) refuse("the manifest's layer has a {0}; give it with --{0}", name);
}

Memory upload(const Device& device, ByteView data) {
  if (data.empty()) return nullptr;
  Memory memory = device.allocate(std::ssize(data));
  device.copy(memory.get(), data.data(), std::ssize(data));
  return memory;
}

void write_output(const std::string& path, const std::vector<i64>& shape, ByteView y, DType dtype) {
  const DType wide = dtype == DType::f64 ? DType::f64 : DType::f32;
  write_file(path,
             format_npy(wide == DType::f64 ? "<f8" : "<f4", shape, converted(y, dtype, wide)));
}

// With the operands that the flags name. A live layer runs as a baked one.
LayerSettings settings_for(const RunFlags& flags, const LoadedLayer& file, const Target& target) {
  LayerSettings settings = settings_on(target, file.settings);
  if (settings.op != LayerKind::linear && settings.op != LayerKind::gated)
    refuse("run computes linear and gated layers, not {}", name_of(settings.op));
  if (file.matrices.empty()) refuse("the layer {} has no weights", excerpt(file.name));
  check_operand("bias", settings.linear.bias, flags.bias);
  check_operand("residual", settings.linear.residual, flags.residual);
  settings.linear.bias = flags.bias.has_value();
  settings.linear.residual = flags.residual.has_value();
  settings.linear.live = settings.linear.f32_gradient = false;
  settings.passes.clear();
  return settings;
}

LinearOptions options_of(const LayerSettings& settings, const std::string& name) {
  LinearOptions options{.batches = settings.batches, .name = name};
  copy_fields<LayerSpec>(settings, options);
  copy_fields<LinearParameters>(settings.linear_parameters(), options);
  return options;
}

// A layer's weights and X, as it takes them from the host. Quantizers get f32, so that nothing is
// rounded twice.
class HostOperands {
 public:
  HostOperands(const RunFlags& flags, const LoadedLayer& file, const LinearOptions& options)
      : masks_(file.masks),
        dtype_(options.quantization == Quantization::none ? options.dtype : DType::f32) {
    const bool is_fp8 = options.quantization == Quantization::fp8;
    naming("layer " + file.name, [&] {
      for (std::size_t i = 0; i < masks_.size(); ++i) {
        const Matrix& matrix = file.matrices[i];
        if (!file.settings.dtype && !matrix.traits.dtype && !holds_exactly(dtype_, matrix))
          refuse("{} would round its integers; choose a type with --dtype", name_of(dtype_));
        values_.push_back(block_values(matrix, masks_[i], file.settings.load.grid, dtype_));
      }
      if (options.quantization != Quantization::none && masks_.size() == 1)
        quantized_ = quantize(masks_.front(), values_of(0), options);
    });
    x = read_array(flags.input, is_fp8 ? DType::f32 : options.dtype);
    check_input(flags, x, masks_.front().shape());
    batch = x.shape.size() == 2 ? x.shape.front() : 1;
    if (!is_fp8) return;
    Fp8Activations coded = naming_file(flags.input, [&] {
      return quantize_activations({x.data.data(), DType::f32, {batch, x.shape.back()}});
    });
    x.data = std::move(coded.codes);
    x_scales = std::move(coded.scales);
  }

  Weights pack(const LinearLayer& layer) const {
    if (quantized_) return layer.pack(*quantized_);
    return masks_.size() == 1 ? layer.pack(values_of(0)) : layer.pack(values_of(0), values_of(1));
  }

  Array x;
  std::vector<float> x_scales;
  i64 batch = 0;

 private:
  Values values_of(std::size_t part) const {
    const Mask& mask = masks_[part];
    return {values_[part].data(), dtype_, {mask.blocks(), mask.block().rows, mask.block().cols}};
  }

  std::vector<Mask> masks_;
  DType dtype_;
  std::vector<Bytes> values_;
  std::optional<QuantizedValues> quantized_;
};

// The operands of a norm and of RoPE, on the device.
class FusedOperands {
 public:
  FusedOperands(const RunFlags& flags, const Linear& operation, const Device& device, i64 batch)
      : device_(device), dtype_(operation.options().dtype) {
    const LinearParameters& options = operation.options();
    const auto [rows, cols] = operation.shape();
    const bool norms = options.takes_norm();
    const bool leaves = options.next_norm != Norm::none;
    const i64 head = options.rotates() ? operation.head_size() : 0;
    norm.weight = load("norm-weight", flags.norm_weight, norms, {operation.norm_length()});
    norm.bias = load("norm-bias", flags.norm_bias, norms && options.norm == Norm::layer,
                     {operation.norm_length()});
    rope.cos = load("cos", flags.cos, options.rotates(), {batch, head});
    rope.sin = load("sin", flags.sin, options.rotates(), {batch, head});
    rope.q_weight = load("q-weight", flags.q_weight, options.qk_norm, {head});
    rope.k_weight = load("k-weight", flags.k_weight, options.qk_norm, {head});
    if (is_given("epsilon", flags.epsilon, options.norm != Norm::none || options.qk_norm))
      norm.epsilon = parse_real("--epsilon", *flags.epsilon, 1e-30, 1);
    if (options.norms_x()) norm.normed = allocate({batch, cols}, dtype_);
    deferred.x_statistics =
        static_cast<const float*>(load("x-statistics", flags.x_statistics, options.norm_deferred,
                                       {batch, statistics_of(options.norm, cols)}, DType::f32));
    deferred.next_weight = load("next-weight", flags.next_weight, leaves, {rows});
    deferred.weighted = add_output("weighted", flags.weighted, leaves, {batch, rows}, dtype_);
    deferred.y_statistics = static_cast<float*>(
        add_output("y-statistics", flags.y_statistics, leaves,
                   {batch, statistics_of(options.next_norm, rows)}, DType::f32));
  }

  void write_outputs() const {
    for (const auto& [path, shape, dtype, memory] : outputs_) {
      Bytes data(shape.rows * shape.cols * size_of(dtype));
      device_.copy(data.data(), memory, std::ssize(data));
      write_output(path, {shape.rows, shape.cols}, data, dtype);
    }
  }

  NormOperands norm;
  RopeOperands rope;
  DeferredOperands deferred;

 private:
  struct Output {
    std::string path;
    Shape shape;
    DType dtype;
    void* memory;
  };

  void* allocate(Shape shape, DType dtype) {
    return held_.emplace_back(device_.allocate(shape.rows * shape.cols * size_of(dtype))).get();
  }

  void* add_output(std::string_view name, const Text& path, bool is_needed, Shape shape,
                   DType dtype) {
    if (!is_given(name, path, is_needed)) return nullptr;
    return outputs_.emplace_back(Output{*path, shape, dtype, allocate(shape, dtype)}).memory;
  }

  static bool is_given(std::string_view name, const Text& value, bool is_needed) {
    if (is_needed && !value) refuse("the layer needs --{}", name);
    if (!is_needed && value)
      refuse("the layer has no use for --{}; see --norm, --next-norm and --rope-heads", name);
    return is_needed;
  }

  const void* load(std::string_view name, const Text& path, bool is_needed,
                   const std::vector<i64>& shape, std::optional<DType> dtype = {}) {
    if (!is_given(name, path, is_needed)) return nullptr;
    return held_
        .emplace_back(upload(device_, read_optional(path, dtype.value_or(dtype_), shape).data))
        .get();
  }

  const Device& device_;
  DType dtype_;
  std::vector<Memory> held_;
  std::vector<Output> outputs_;
};

void run(const RunFlags& flags) {
  // Every input is checked before the request, which may record a miss.
  const LayerSettings given = flags.layer.settings(flags.batches);
  const LibraryOptions library_options{.database = flags.database.parse(),
                                       .on_miss = parse_name<MissPolicy>(flags.on_miss),
                                       .miss_file = flags.miss_file.value_or("")};
  std::set<std::filesystem::path> written;
  for (const Text& path : {Text(flags.output), flags.weighted, flags.y_statistics}) {
    if (!path) continue;
    check_output(*path, flags.layer.paths, library_options.database);
    if (!written.insert(std::filesystem::absolute(*path).lexically_normal()).second)
      refuse("{} is named for two outputs", printable(*path));
  }
  if (flags.layer.paths.empty()) refuse("name the weights' file; see 'maskforge run --help'");
  const LoadedLayer file = load_layer(flags.layer.paths, {}, given, Content::values);
  check_name(file.name);
  const std::shared_ptr<Device> device = flags.device.open();
  const LayerSettings settings = settings_for(flags, file, device->target());
  const auto operation = as_tuned_on(device->target(), settings).operations(file.masks).front();
  LinearOptions options = options_of(settings, file.name);
  const DType dtype = options.dtype;
  const HostOperands host(flags, file, options);
  const Shape outputs{host.batch, file.masks.front().shape().rows};
  std::vector<i64> y_shape = host.x.shape;
  y_shape.back() = outputs.cols;
  const auto& linear = dynamic_cast<const Linear&>(*operation);
  const Array bias =
      read_optional(flags.bias, dtype, {linear.options().bias_lines() * outputs.cols});
  const Array residual = read_optional(flags.residual, dtype, y_shape);
  const FusedOperands fused(flags, linear, *device, host.batch);

  const auto engine =
      std::make_shared<Engine>(device, library_options, flags.environment().executable);
  if (options.batches.empty()) options.batches = engine->tuned_batches(operation);
  if (options.batches.empty()) options.batches = {std::clamp<i64>(host.batch, 1, kMaxTuningBatch)};
  const Library library = Internal::library(engine);
  const LinearLayer layer = settings.op == LayerKind::gated
                                ? library.gated_linear(file.masks[0], file.masks[1], options)
                                : library.linear(file.masks[0], options);
  const Weights weights = host.pack(layer);
  const std::array inputs{upload(*device, host.x.data), upload(*device, bias.data),
                          upload(*device, residual.data), upload(*device, bytes_of(host.x_scales))};
  Bytes y(outputs.rows * outputs.cols * (options.fp8_output ? 1 : size_of(dtype)));
  std::vector<float> y_scales(
      options.fp8_output ? outputs.rows * ceil_div(outputs.cols, Linear::kFp8Group) : 0);
  const Memory output = device->allocate(std::ssize(y));
  const Memory output_scales = upload(*device, bytes_of(y_scales));
  const Workspace workspace = layer.make_workspace(host.batch);
  layer.run({.x = inputs[0].get(),
             .weights = weights,
             .bias = inputs[1].get(),
             .residual = inputs[2].get(),
             .y = output.get(),
             .batch = host.batch,
             .x_scales = static_cast<const float*>(inputs[3].get()),
             .y_scales = static_cast<float*>(output_scales.get()),
             .norm = fused.norm,
             .rope = fused.rope,
             .deferred = fused.deferred},
            workspace);
  device->synchronize();
  device->copy(y.data(), output.get(), std::ssize(y));
  fused.write_outputs();
  if (y_scales.empty()) {
    write_output(flags.output, y_shape, y, dtype);
  } else {
    device->copy(y_scales.data(), output_scales.get(), std::ssize(bytes_of(y_scales)));
    write_output(flags.output, y_shape, bytes_of(dequantize({outputs, y, y_scales})), DType::f32);
  }

  const auto& kernels = layer.kernels();
  const KernelInfo& used = *std::ranges::lower_bound(
      kernels, std::min(host.batch, kernels.back().batch), {}, &KernelInfo::batch);
  if (!used.miss.empty()) fmt::print(stderr, "{}\n", used.miss);
  print_result({{"output", flags.output},
                {"shape", y_shape},
                {"dtype", name_of(dtype)},
                {"mask_hash", Key::hash_of(file.masks)},
                {"batch", used.batch},
                {"family", used.family},
                {"layout", used.layout},
                {"origin", name_of(used.origin)}},
               flags.json);
}

}  // namespace

void add_run_command(const Command& root) {
  root.add("run", "Compute one product through the runtime", run);
}

}  // namespace cli
}  // namespace maskforge
