#include "cli/flags.h"

#include <charconv>

#include "base/limits.h"
#include "base/spellings.h"
#include "cache/store.h"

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

std::string flag_of(const Setting& setting) {
  std::string flag = fmt::format("--{}", setting.key);
  std::ranges::replace(flag, '_', '-');
  return flag;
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

void OperationFlags::add_to(const Command& command, std::initializer_list<std::string_view> omitted,
                            std::initializer_list<LayerKind> kinds) {
  constexpr std::array kValues{"", "N", "NAME", "NAME,..."};  // by the form
  command.option(
      "--dtype", "TYPE", dtype_,
      all_names<DType>() + "; by default the file's, else bf16 on a GPU and f32 on a CPU");
  for (std::size_t i = 0; i < flags_.size(); ++i) {
    const Setting& setting = all_settings()[i];
    const auto applies = [&](LayerKind kind) { return setting.applies_to(kind); };
    if (std::ranges::count(omitted, setting.key) > 0 ||
        (!std::empty(kinds) && std::ranges::none_of(kinds, applies))) {
      continue;
    }
    if (setting.form == Setting::Form::toggle) {
      command.flag(flag_of(setting), flags_[i].present, setting.help);
    } else {
      command.option(flag_of(setting), kValues.at(static_cast<int>(setting.form)), flags_[i].text,
                     setting.help);
    }
  }
}

bool OperationFlags::given() const {
  return dtype_ ||
         std::ranges::any_of(flags_, [](const Flag& flag) { return flag.text || flag.present; });
}

Text OperationFlags::take_op() {
  const auto setting = std::ranges::find(all_settings(), "op", &Setting::key);
  return std::exchange(flags_.at(setting - all_settings().begin()).text, {});
}

LayerSettings OperationFlags::parse() const {
  LayerSettings settings;
  if (dtype_) settings.dtype = parse_spelling<DType>(*dtype_);
  for (std::size_t i = 0; i < flags_.size(); ++i) {
    const Setting& setting = all_settings()[i];
    const auto& [text, present] = flags_[i];
    if (present) {
      setting.set(settings, 1, {});
    } else if (text && setting.form == Setting::Form::count) {
      setting.set(settings,
                  parse_integer(flag_of(setting), *text, setting.info.min, setting.info.max), {});
    } else if (text) {
      const bool several = setting.form == Setting::Form::names;
      setting.set(settings, 0, several ? split_list(*text) : std::vector<std::string_view>{*text});
    }
  }
  return settings;
}

void check_flags_apply(const LayerSettings& settings) {
  for (const Setting& setting : all_settings()) {
    if (setting.is_set(settings) && !setting.applies_to(settings.op))
      setting.reject(flag_of(setting), settings.op);
  }
}

LayerSettings settings_on(const Target& target, LayerSettings settings) {
  if (!settings.dtype) settings.dtype = target.is_cpu() ? DType::f32 : DType::bf16;
  return settings;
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
