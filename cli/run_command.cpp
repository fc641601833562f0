#include <fmt/format.h>

#include "cli/flags.h"
#include "cli/layers.h"
#include "cli/output.h"
#include "problem/dtype.h"
#include "problem/files.h"
#include "problem/formats/npy.h"
#include "problem/limits.h"
#include "runtime/internal.h"

namespace maskforge {

template <>
struct Names<MissPolicy> {
  static constexpr std::string_view kWhat = "miss policy";
  static constexpr std::array kNames{"heuristic", "tune", "fail"};
};

template <>
struct Names<Origin> {
  static constexpr std::string_view kWhat = "origin";
  static constexpr std::array kNames{"tuned", "recompiled", "borrowed", "heuristic", "unmeasured"};
};

namespace cli {
namespace {

struct RunFlags {
  std::string weights;
  std::string input;
  std::string output;
  Text bias;
  Text residual;
  Text batches;
  Text on_miss;
  Text miss_file;
  MaskFlags mask;
  OperationFlags operation;
  LayoutFlags layout;
  DatabaseFlag database;
  Text device;
  bool json = false;
};

struct Array {
  std::vector<i64> shape;
  Bytes data;  // in the layer's type
};

Bytes narrowed(std::span<const double> values, DType dtype) {
  Bytes data(values.size() * size_of(dtype));
  convert_elements(DType::f64, values.data(), dtype, data.data(), std::ssize(values));
  return data;
}

Array read_array(const std::string& path, DType dtype) {
  const MappedFile file(path);
  return naming_file(path, [&] {
    const NpyArray array(file.bytes());
    return Array{array.shape(), narrowed(array.values(), dtype)};
  });
}

Array read_optional(const Text& path, DType dtype, const std::vector<i64>& shape) {
  if (!path) return {};
  Array array = read_array(*path, dtype);
  if (array.shape != shape) {
    refuse("{}: the shape is ({}), but must be ({})", printable(*path),
           fmt::join(array.shape, ", "), fmt::join(shape, ", "));
  }
  return array;
}

void check_input(const RunFlags& flags, const Array& x, Shape weights) {
  if (!x.shape.empty() && x.shape.back() == weights.cols) return;
  const bool swapped = !x.shape.empty() && x.shape.back() == weights.rows;
  refuse("{} has the shape ({}), but the weights are {} (outputs x inputs) and take rows of {}{}",
         printable(flags.input), fmt::join(x.shape, ", "), to_string(weights), weights.cols,
         !swapped               ? ""
         : flags.mask.transpose ? "; leave out --transpose"
                                : "; if they are inputs x outputs, add --transpose");
}

// A manifest says whether its layer has an operand, and a flag names the file.
void check_operand(std::string_view name, bool needed, const Text& file) {
  if (needed && !file) refuse("the manifest's layer has a {0}; give it with --{0}", name);
}

Memory upload(const Device& device, const Bytes& data) {
  if (data.empty()) return nullptr;
  Memory memory = device.allocate(std::ssize(data));
  device.copy(memory.get(), data.data(), std::ssize(data));
  return memory;
}

void write_output(const std::string& path, const std::vector<i64>& shape, const Bytes& y,
                  DType dtype) {
  const DType wide = dtype == DType::f64 ? DType::f64 : DType::f32;
  const i64 count = std::ssize(y) / size_of(dtype);
  Bytes data(count * size_of(wide));
  convert_elements(dtype, y.data(), wide, data.data(), count);
  write_file(path, format_npy(wide == DType::f64 ? "<f8" : "<f4", shape, data));
}

void check_output(const RunFlags& flags, const std::filesystem::path& database) {
  check_writable(flags.output);
  std::error_code ignored;
  const auto output =
      std::filesystem::weakly_canonical(std::filesystem::absolute(flags.output), ignored);
  for (const std::filesystem::path& kept : {database, std::filesystem::absolute(flags.weights)}) {
    if (output == std::filesystem::weakly_canonical(kept, ignored)) {
      refuse("--output would overwrite {}; name another file", printable(kept.string()));
    }
  }
}

void run(const RunFlags& flags, const Environment& environment) {
  // Every input is checked before the request, which may record a miss.
  const LayerSettings given =
      settings_from(flags.mask, flags.operation, flags.layout, flags.batches);
  const LibraryOptions library{
      .database = flags.database.parse(),
      .on_miss = parse_name<MissPolicy>(flags.on_miss.value_or("heuristic")),
      .miss_file = flags.miss_file.value_or("")};
  check_output(flags, library.database);
  const LoadedLayer file = load_layer(flags.weights, given, Content::values);
  const Mask& mask = file.mask;
  const LayerSettings& settings = file.settings;
  const std::shared_ptr<Device> device = environment.open_device(flags.device.value_or(""));
  LinearParameters parameters = parameters_on(device->target(), settings);
  check_operand("bias", parameters.bias, flags.bias);
  check_operand("residual", parameters.residual, flags.residual);
  parameters.bias = flags.bias.has_value();
  parameters.residual = flags.residual.has_value();
  const DType dtype = parameters.dtype;
  const Bytes values = naming_file(
      flags.weights, [&] { return block_values(file.matrix, mask, settings.load.grid, dtype); });
  const Array x = read_array(flags.input, dtype);
  check_input(flags, x, mask.shape());
  const i64 batch = x.shape.size() == 2 ? x.shape.front() : 1;
  std::vector<i64> y_shape = x.shape;
  y_shape.back() = mask.shape().rows;
  const Array bias = read_optional(flags.bias, dtype, {mask.shape().rows});
  const Array residual = read_optional(flags.residual, dtype, y_shape);

  const auto engine = std::make_shared<Engine>(device, library, environment.executable);
  std::vector<i64> batches = settings.batches;
  if (batches.empty()) batches = engine->tuned_batches(std::make_shared<Linear>(mask, parameters));
  if (batches.empty()) batches = {std::clamp<i64>(batch, 1, kMaxTuningBatch)};
  const LinearLayer layer =
      Internal::library(engine).linear(mask, {.dtype = dtype,
                                              .batches = batches,
                                              .bias = parameters.bias,
                                              .activation = parameters.activation,
                                              .residual = parameters.residual,
                                              .compact = settings.compact,
                                              .layouts = settings.layouts,
                                              .sm_limit = parameters.sm_limit,
                                              .threads = parameters.threads,
                                              .tf32 = parameters.tf32,
                                              .name = file.name});
  const Weights weights =
      layer.pack({values.data(), dtype, {mask.blocks(), mask.block().rows, mask.block().cols}});
  const std::array inputs{upload(*device, x.data), upload(*device, bias.data),
                          upload(*device, residual.data)};
  Bytes y(batch * mask.shape().rows * size_of(dtype));
  const Memory output = device->allocate(std::ssize(y));
  const Workspace workspace = layer.make_workspace();
  layer.run({inputs[0].get(), weights, inputs[1].get(), inputs[2].get(), output.get(), batch},
            workspace);
  device->synchronize();
  device->copy(y.data(), output.get(), std::ssize(y));
  write_output(flags.output, y_shape, y, dtype);

  const auto& kernels = layer.kernels();
  const KernelInfo& used = *std::ranges::lower_bound(kernels, std::min(batch, kernels.back().batch),
                                                     {}, &KernelInfo::batch);
  if (!used.miss.empty()) fmt::print(stderr, "{}\n", used.miss);
  print_result({{"output", flags.output},
                {"shape", y_shape},
                {"dtype", name_of(dtype)},
                {"mask_hash", mask.hash()},
                {"batch", used.batch},
                {"family", used.family},
                {"layout", used.layout},
                {"origin", name_of(used.origin)}},
               flags.json);
}

}  // namespace

void add_run_command(const Command& root, const Environment& environment) {
  const Command command = root.command("run", "Compute one product through the runtime");
  auto& flags =
      command.on_run<RunFlags>([&environment](const RunFlags& given) { run(given, environment); });
  command.required("weights", "FILE", flags.weights,
                   "The weights W, outputs x inputs; also FILE:TENSOR or MANIFEST:LAYER");
  command.required("--input", "X.npy", flags.input, "Batch x inputs");
  command.required("-o,--output", "Y.npy", flags.output, "Written as f32, or as f64 for f64");
  command.option("--bias", "B.npy", flags.bias, "Added before the activation");
  command.option("--residual", "R.npy", flags.residual, "Added after the activation");
  command.option("--batch", "M,M,...", flags.batches,
                 "The tuning points; by default the database's, else the input's");
  command.option("--on-miss", "POLICY", flags.on_miss,
                 all_names<MissPolicy>() + "; heuristic by default");
  command.option("--miss-file", "FILE", flags.miss_file, "Also append misses to this .jsonl file");
  flags.mask.add_to(command);
  flags.operation.add_to(command, false);
  flags.layout.add_to(command);
  flags.database.add_to(command);
  add_device_flag(command, flags.device);
  add_json_flag(command, flags.json);
}

}  // namespace cli
}  // namespace maskforge
