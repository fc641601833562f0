#include "cli/flags.h"

#include "base/limits.h"
#include "base/spellings.h"
#include "cache/location.h"
#include "io/matrix_file.h"

namespace maskforge::cli {
namespace fs = std::filesystem;
namespace {

std::string flag_of(const Setting& setting) { return "--" + replaced(setting.key, "_", "-"); }

// Also where neither exists yet.
bool is_same_file(const fs::path& a, const fs::path& b) {
  std::error_code error;
  if (fs::equivalent(a, b, error)) return true;
  return fs::weakly_canonical(fs::absolute(a), error) ==
             fs::weakly_canonical(fs::absolute(b), error) &&
         !error;
}

}  // namespace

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

LoadOptions MaskFlags::parse() const {
  if (grid && !block)
    refuse("--grid needs --block, the size of the block that an entry stands for");
  return {block ? std::optional(parse_shape("--block", *block)) : std::nullopt, grid, transpose};
}

OperationFlags::OperationFlags(const Command& command, const Words& omitted, unsigned layer_kinds)
    : dtype_(command.option(
          "--dtype", "TYPE",
          all_names<DType>() + "; by default the file's, else bf16 on a GPU and f32 on a CPU")) {
  constexpr std::array kTypes{"", "N", "NAME", "NAME,..."};  // by the form
  for (const Setting& setting : all_settings()) {
    if (std::ranges::count(omitted, setting.key) > 0 || (setting.info.kinds & layer_kinds) == 0)
      continue;
    if (setting.form == Setting::Form::toggle) {
      toggles_[&setting] = &command.flag(flag_of(setting), setting.help);
    } else {
      values_[&setting] = &command.option(flag_of(setting),
                                          kTypes.at(static_cast<int>(setting.form)), setting.help);
    }
  }
}

bool OperationFlags::given() const {
  const auto is_given = [](const auto& flag) { return static_cast<bool>(*flag.second); };
  return dtype_ || std::ranges::any_of(toggles_, is_given) ||
         std::ranges::any_of(values_, is_given);
}

Text OperationFlags::take_op() {
  return *values_.extract(&*std::ranges::find(all_settings(), "op", &Setting::key)).mapped();
}

LayerSettings OperationFlags::parse() const {
  LayerSettings settings;
  if (dtype_) settings.dtype = parse_spelling<DType>(*dtype_);
  for (const auto& [setting, present] : toggles_) {
    if (*present) setting->set(settings, 1, {});
  }
  for (const auto& [setting, value] : values_) {
    if (!*value) continue;
    const std::string_view text = **value;
    if (setting->form == Setting::Form::count) {
      setting->set(settings,
                   parse_integer(flag_of(*setting), text, setting->info.min, setting->info.max),
                   {});
    } else {
      setting->set(settings, 0,
                   setting->form == Setting::Form::names ? split_list(text) : std::vector{text});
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

fs::path DatabaseFlag::parse() const {
  if (path && path->empty()) refuse("--db takes a file's name, but got an empty one");
  return database_path(path.value_or(""));
}

void DatabaseFlag::require_file() const {
  if (path && !fs::exists(parse())) refuse("database {}: there is no such file", shown(parse()));
}

const std::string& matrix_output_flag(const Command& command) {
  return command.required("-o,--output", "FILE",
                          "A .npy, .npz, .mtx, .txt, .csv or .tsv file to write");
}

void check_output(const fs::path& output, const Words& inputs, const fs::path& database,
                  bool is_database) {
  if (output.empty()) refuse("the output takes a file's name, but got an empty one");
  (is_database ? check_replaceable : check_writable)(output);
  if (!database.empty() && is_same_file(output, database))
    refuse("the output would overwrite the database {}; name another file", shown(output));
  for (const std::string& input : inputs) {
    if (!input.empty() && is_same_file(output, Source(input).file))
      refuse("the output would overwrite the input {}; name another file", printable(input));
  }
}

}  // namespace maskforge::cli
