#include "cli/flags.h"

#include <charconv>

#include "cache/store.h"
#include "problem/limits.h"

namespace maskforge::cli {
namespace {

template <class Number>
std::optional<Number> number_in(std::string_view text, Number least, Number most) {
  Number value{};
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), value);
  if (error == std::errc() && end == text.data() + text.size() && value >= least && value <= most) {
    return value;
  }
  return std::nullopt;
}

}  // namespace

i64 parse_integer(std::string_view flag, std::string_view text, i64 least, i64 most) {
  if (const auto value = number_in(text, least, most)) return *value;
  refuse("{} takes a whole number from {} to {}, not {}", flag, least, most, excerpt(text));
}

double parse_real(std::string_view flag, std::string_view text, double least, double most) {
  if (const auto value = number_in(text, least, most)) return *value;
  refuse("{} takes a number from {} to {}, not {}", flag, least, most, excerpt(text));
}

Shape parse_shape(std::string_view flag, std::string_view text) {
  const std::size_t cross = text.find_first_of("xX");
  const auto rows = number_in<i64>(text.substr(0, cross), 1, kMaxDimension);
  const auto cols = cross == std::string_view::npos
                        ? rows
                        : number_in<i64>(text.substr(cross + 1), 1, kMaxDimension);
  if (!rows || !cols) {
    refuse("{} takes ROWSxCOLUMNS or one number for both, each from 1 to {}, not {}", flag,
           kMaxDimension, excerpt(text));
  }
  return {*rows, *cols};
}

std::vector<std::string_view> split_list(std::string_view text) {
  std::vector<std::string_view> items;
  for (std::size_t start = 0; start <= text.size();) {
    const std::size_t comma = std::min(text.size(), text.find(',', start));
    items.push_back(text.substr(start, comma - start));
    start = comma + 1;
  }
  return items;
}

std::vector<i64> parse_batches(std::string_view text) {
  std::vector<i64> batches;
  for (const std::string_view item : split_list(text)) {
    batches.push_back(parse_integer("--batch", item, 1, kMaxTuningBatch));
  }
  return buckets(batches);
}

i64 parse_batch(std::string_view command, std::string_view text) {
  const std::vector<i64> batches = parse_batches(text);
  if (batches.size() > 1) refuse("{} takes one batch, not {}", command, excerpt(text));
  return batches.front();
}

void MaskFlags::add_to(const Command& command) {
  command.option("--block", "R[xC]", block,
                 "The block's shape; by default a BSR file's own, else detected");
  command.flag("--grid", grid, "Each entry of the file stands for a whole block");
  command.flag("--transpose", transpose, "The file is inputs x outputs");
}

LoadOptions MaskFlags::parse() const {
  if (grid && !block)
    refuse("--grid needs --block, the size of the block that an entry stands for");
  return {block ? std::optional(parse_shape("--block", *block)) : std::nullopt, grid, transpose};
}

void OperationFlags::add_to(const Command& command, bool with_switches) {
  command.option("--op", "NAME", op, "The operation: linear");
  command.option(
      "--dtype", "TYPE", dtype,
      all_names<DType>() + "; by default the file's, else bf16 on a GPU and f32 on a CPU");
  command.option("--activation", "NAME", activation, all_names<Activation>());
  command.option("--sm-limit", "N", sm_limit, "The most SMs that a persistent kernel may hold");
  command.option("--threads", "N", threads, "The most on a CPU; by default one for each core");
  command.flag("--tf32", tf32, "With f32: let tensor cores round X and W to tf32");
  if (!with_switches) return;
  command.flag("--bias", bias, "Add a bias before the activation");
  command.flag("--residual", residual, "Add a residual after the activation");
}

void OperationFlags::add_training_to(const Command& command) {
  command.flag("--live", live, "For training: all three passes, under any mask of like density");
  command.flag("--f32-gradient", f32_gradient, "With --live and a 16-bit type: dW is f32");
}

LinearParameters OperationFlags::parse() const {
  if (op && *op != Linear::kName)
    refuse("unknown operation {}; use {}", excerpt(*op), Linear::kName);
  return {
      .bias = bias,
      .activation = parse_name<Activation>(activation.value_or("none")),
      .residual = residual,
      .sm_limit = static_cast<int>(parse_integer("--sm-limit", sm_limit.value_or("0"), 0, 65536)),
      .threads =
          static_cast<int>(parse_integer("--threads", threads.value_or("0"), 0, kMaxThreads)),
      .tf32 = tf32,
      .live = live,
      .f32_gradient = f32_gradient};
}

void LayoutFlags::add_to(const Command& command) {
  command.flag("--compact", compact, "Never hold the weights as a dense matrix");
  command.option("--layouts", "N", layouts, "How many packed copies a layer may hold: 1 or 2");
}

LayoutRules LayoutFlags::parse() const {
  return {compact, static_cast<int>(parse_integer("--layouts", layouts.value_or("1"), 1, 2))};
}

LayerSettings settings_from(const MaskFlags& mask, const OperationFlags& operation,
                            const LayoutFlags& layout, const Text& batches) {
  const LayoutRules rules = layout.parse();
  LayerSettings settings{.load = mask.parse(),
                         .parameters = operation.parse(),
                         .compact = rules.compact,
                         .layouts = rules.layouts};
  if (operation.dtype) settings.dtype = parse_name<DType>(*operation.dtype);
  if (batches) settings.batches = parse_batches(*batches);
  return settings;
}

LinearParameters parameters_on(const Target& target, LayerSettings settings) {
  if (!settings.dtype && target.is_cpu()) settings.dtype = DType::f32;
  return settings.typed_parameters();
}

void DatabaseFlag::add_to(const Command& command) {
  command.option(
      "--db", "FILE", path,
      "The database; by default $MASKFORGE_DB, else maskforge/kernels.db in the XDG cache");
}

std::filesystem::path DatabaseFlag::parse() const {
  if (path && path->empty()) refuse("--db takes a file's name, but got an empty one");
  return database_path(path.value_or(""));
}

void DatabaseFlag::require_file() const {
  if (path && !std::filesystem::exists(parse()))
    refuse("database {}: there is no such file", printable(parse().string()));
}

void add_device_flag(const Command& command, Text& device) {
  command.option("--device", "DEVICE", device,
                 "cpu, cuda or cuda:N; by default the first GPU, else the CPU");
}

void add_matrix_output_flag(const Command& command, std::string& output) {
  command.required("-o,--output", "FILE", output,
                   "A .npy, .npz, .mtx, .txt, .csv or .tsv file to write");
}

void add_json_flag(const Command& command, bool& json) {
  command.flag("--json", json, "Print the result as JSON");
}

}  // namespace maskforge::cli
