#include "cli/db/db_common.h"

#include "base/files.h"
#include "cli/tune/tune_report.h"

namespace maskforge::cli {
namespace fs = std::filesystem;

std::unique_ptr<Store> open_existing(const DatabaseFlag& flag) {
  std::unique_ptr<Store> store = Store::open_to_read(flag.parse());
  if (!store) flag.require_file();
  return store;
}

void check_output(const fs::path& output, const fs::path& source, bool is_database) {
  if (output.empty()) refuse("--output takes a file's name, but got an empty one");
  (is_database ? check_replaceable : check_writable)(output);
  const std::optional<FileId> existing = FileId::of(output);
  if (existing && existing == FileId::of(source)) {
    refuse("--output would overwrite the database {}; name another file",
           printable(output.string()));
  }
}

void FilterFlags::add_to(const Command& command, bool with_op) {
  command.option("--name,--layer", "NAME", name, "Only this layer; * and ? are wildcards");
  command.option("--mask", "HASH", mask, "Only masks whose hash starts so");
  command.option("--device", "DEVICE", device,
                 "Only this device: words of its name, an architecture, cpu, cuda or cuda:N");
  if (with_op)
    command.option("--op", "NAME", op,
                   "Only this operation, or those with this parameter, such as gated");
}

// An empty value would select everything, which an unset variable in a script must not.
Filter FilterFlags::parse(const Environment& environment) const {
  const auto value = [](std::string_view flag, const Text& text) {
    if (text && text->empty()) refuse("{} takes a value, but got an empty one", flag);
    return text.value_or("");
  };
  Filter filter{value("--name", name), value("--mask", mask), value("--device", device),
                value("--op", op)};
  if (filter.mask.find_first_not_of("0123456789abcdef") != std::string::npos) {
    refuse("--mask takes the start of a hash, as 'mask info' prints it, not {}",
           excerpt(filter.mask));
  }
  if (filter.device.starts_with("cuda:"))
    filter.device = environment.open_device(filter.device)->target().device;
  return filter;
}

bool Freshness::is_current(const Key& key, const Winner& winner) {
  if (winner.generator == generator_version()) return true;
  const auto [verdict, is_new] = revalidated_.try_emplace(key);
  if (is_new) verdict->second = !retune_reason(revalidated_record(*store_, key), {});
  return verdict->second;
}

std::optional<RetuneReason> Freshness::staleness_of(const Key& key, const Winner& winner) {
  if (!is_current(key, winner)) return RetuneReason::generator;
  const Target target{key.arch};
  const auto [compiler, is_new] = compilers_.try_emplace(target.is_cpu());
  try {
    if (is_new) compiler->second = environment_.compiler_for(target).identity();
  } catch (const Error&) {
    compiler->second.clear();
  }
  if (compiler->second.empty() || compiler->second == winner.compiler) return std::nullopt;
  return RetuneReason::compiler;
}

bool Freshness::is_stale(const Entry& entry) {
  return std::ranges::any_of(entry.winners, [&](const Winner& winner) {
    return staleness_of(entry.key, winner).has_value();
  });
}

std::string brief_names(const std::vector<std::string>& names) {
  constexpr std::size_t kWidth = 48;
  if (names.empty()) return "";
  std::string text = names.front();
  if (text.size() > kWidth) {
    // Layers differ most at the end. The cut falls between UTF-8 characters.
    std::size_t start = text.size() - (kWidth - 3);
    while (start < text.size() && (text[start] & 0xc0) == 0x80) ++start;
    text = "..." + text.substr(start);
  }
  std::size_t shown = 1;
  for (; shown < names.size() && text.size() + names[shown].size() < kWidth; ++shown)
    text += "," + names[shown];
  return shown == names.size() ? text : fmt::format("{} +{}", text, names.size() - shown);
}

Json describe(const Counts& counts) {
  return {{"masks", counts.masks},
          {"problems", counts.problems},
          {"winners", counts.winners},
          {"trials", counts.trials},
          {"misses", counts.misses},
          {"binaries", counts.binaries},
          {"binary_bytes", counts.binary_bytes}};
}

Json describe(const Entry& entry) {
  return {{"id", entry.id},
          {"names", entry.names},
          {"mask_hash", entry.key.mask_hash},
          {"rows", entry.shape.rows},
          {"cols", entry.shape.cols},
          {"block", to_json(entry.block)},
          {"blocks", entry.blocks},
          {"op", entry.key.operation},
          {"parameters", parse_or_text(entry.key.parameters)},
          {"arch", entry.key.arch},
          {"device", entry.key.device},
          {"processors", entry.key.processors},
          {"batch", entry.key.batch}};
}

Json describe(const Key& key, const Winner& winner, Freshness& freshness) {
  const std::optional<RetuneReason> staleness = freshness.staleness_of(key, winner);
  return {{"family", winner.family},
          {"layout", winner.layout},
          {"config", parse_or_text(winner.config)},
          {"time_us", to_json(winner.time_us)},
          {"measured", winner.time_us.has_value()},
          {"stale", staleness.has_value()},
          {"stale_by", staleness ? Json(name_of(*staleness)) : Json()},
          {"effort", winner.effort},
          {"compiler", winner.compiler},
          {"tuned_at", winner.tuned_at}};
}

Json describe(const Entry& entry, const Winner& winner, Freshness& freshness) {
  Json fields = describe(entry);
  fields.update(describe(entry.key, winner, freshness));
  fields["dense_us"] = to_json(dense_time(entry.winners));
  return fields;
}

void add_db_commands(const Command& root, const Environment& environment) {
  const Command group = root.group("db", "Inspect, check, merge and export databases");
  add_db_view_commands(group, environment);
  add_db_upkeep_commands(group, environment);
  add_db_export_command(group, environment);
}

}  // namespace maskforge::cli
